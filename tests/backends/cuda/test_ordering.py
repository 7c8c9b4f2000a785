import numpy as np

from accy.backends.cuda.ordering import Access, prerequisites


def arena(start, stop, writes):
    return Access(("arena", start), ("arena", stop), writes)


def test_readers_of_one_buffer_are_independent_and_its_next_writer_waits_for_all():
    launches = [[arena(0, 8, True)], [arena(0, 8, False)], [arena(4, 8, False)], [arena(0, 16, True)]]
    assert list(map(sorted, prerequisites(launches))) == [[], [0], [0], [1, 2]]


def test_exactly_the_conflicts_are_ordered():
    rng = np.random.default_rng(0)
    launches = [
        [arena(int(at), int(at + rng.integers(1, 9)), rng.random() < 0.4) for at in rng.integers(0, 90, 3)]
        for _ in range(60)
    ]

    def conflict(x, y):
        return any(a.start < b.stop and b.start < a.stop and (a.writes or b.writes) for a in x for b in y)

    def closure(needs):
        found = []
        for earlier in needs:
            found.append(set(earlier).union(*(found[i] for i in earlier)))
        return found

    conflicts = [[i for i in range(j) if conflict(launches[i], x)] for j, x in enumerate(launches)]
    assert closure(prerequisites(launches)) == closure(conflicts)
