"""Squares of vectors, transposed in registers."""

from accy.kernel.values import Value, apply, permute


def _exchanged(a: Value, b: Value, distance: int) -> tuple[Value, Value]:
    """Swaps the odd runs of `distance` lanes in `a` with the even ones in `b`."""
    low = [lane + a.lanes - distance if lane & distance else lane for lane in range(a.lanes)]
    return permute(a, b, low), permute(a, b, [lane + distance for lane in low])


def transposed(rows: list[Value]) -> list[Value]:
    """Each round swaps the off-diagonal quarters of every square of twice its distance."""
    rows, distance = list(rows), len(rows)
    while distance := distance // 2:
        for i in (i for i in range(len(rows)) if not i & distance):
            rows[i], rows[i + distance] = _exchanged(rows[i], rows[i + distance], distance)
    return rows


def lane_sums(vectors: list[Value], combine: str = "add") -> Value:
    """A vector whose lane `i` is the sum of `vectors[i]`: a transpose that adds instead of keeping both."""
    distance = 1
    while distance < vectors[0].lanes:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [apply(combine, *_exchanged(a, b, distance)) for a, b in pairs]
        distance *= 2
    return vectors[0]
