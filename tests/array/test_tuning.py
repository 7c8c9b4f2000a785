"""Tuning. A made-up clock decides the races, so that nothing here depends on real times."""

import dataclasses
import json
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest

import accy
from accy import catalog as c
from accy import kernel as k
from accy.array import tuning
from accy.backends.cuda.architecture import H100
from accy.backends.plan import Launch, walk
from accy.base.errors import FileError, TracingError
from accy.compiler.pipeline import plan_program
from accy.kernel.builder import current
from accy.library import catalog, winners
from accy.library.catalog import FAMILIES, Choice
from accy.tensor.program import record

rng = np.random.default_rng(0)
SCHEDULES = [k.Schedule(threads=n) for n in (32, 64, 128)]


@k.define(schedule=SCHEDULES[0], candidates=SCHEDULES)
def my_relu(out: k.Out, x: k.In):
    """Slightly wrong with 256 threads."""
    for i in k.parallel(out.shape[0]):
        out[i] = max(x[i], 0) + (0.01 if current().schedule.threads == 256 else 0)


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.setattr(winners, "folder", lambda: tmp_path / "tuning")
    entry = c.register(c.Activation, my_relu, function="relu")
    yield tmp_path / "tuning"
    c.unregister(entry)


@pytest.fixture
def last_wins(monkeypatch):
    """In a field, each run is faster than the one before. A duel goes to the challenger, or by `duels`."""

    def measure(runs, device):
        first_wins = len(runs) == 2 and (measure.duels.pop(0) if measure.duels else True)
        return [[float(s)] * 5 for s in range(1, len(runs) + 1)][:: 1 if first_wins else -1]

    measure.duels = []
    monkeypatch.setattr(tuning, "measure", measure)
    return measure


@pytest.fixture(scope="session")
def compiling(device):
    return "simulator" if device == "reference" else device


def normal(*shape, dtype=np.float32, device="cpu"):
    return accy.asarray(rng.normal(size=shape), dtype, device)


def relu_schedule(size=1000, dtype="float32", device="cpu"):
    return c.select(c.Activation("relu", dtype, size), device).schedule


def tune_relu(device="cpu"):
    (tuned,) = accy.tune(accy.jit(accy.nn.relu), normal(1000, device=device))
    return tuned


@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        (lambda x: x.T @ x, (256, 72), accy.float32),
        (lambda x: x @ x.T, (72, 256), accy.bfloat16),
        (lambda x: accy.cumulative_sum(x, axis=1), (2, 4000 * 9), accy.float32),
        (lambda x: accy.cumulative_max(x, axis=0), (3000, 12), accy.float32),
        (accy.argsort, (2, 300), accy.float32),
    ],
)
def test_every_candidate_of_the_built_in_kernels_is_right(function, shape, dtype, compiling, last_wins):
    report = accy.tune(accy.jit(function), normal(*shape, dtype=dtype, device=compiling))
    assert report
    assert [trial.rejected for tuned in report for trial in tuned.trials if trial.seconds is None] == []


def test_a_winner_serves_its_device_dtype_and_size_class(compiling, last_wins):
    tuned = tune_relu(compiling)
    assert [trial.schedule for trial in tuned.trials] == SCHEDULES and tuned.winner is tuned.trials[-1]
    assert {relu_schedule(n, device=compiling) for n in (513, 1000, 1024)} == {SCHEDULES[-1]}
    assert {relu_schedule(n, device=compiling) for n in (512, 1025)} == {SCHEDULES[0]}
    other = "cpu" if compiling == "simulator" else "simulator"
    assert relu_schedule(1000, "float64", compiling) == relu_schedule(device=other) == SCHEDULES[0]


@pytest.mark.parametrize("wrap", [accy.jit, lambda f: f], ids=["jit", "eager"])
def test_code_that_was_already_compiled_changes_to_the_winner(wrap, last_wins, monkeypatch):
    function, x = wrap(accy.nn.relu), normal(300)
    function(x)
    accy.tune(function, x)
    used, expand = [], Choice.expand
    monkeypatch.setattr(
        Choice, "expand", lambda self, *rest: used.append(self.schedule) or expand(self, *rest)
    )
    np.testing.assert_array_equal(function(x), np.maximum(np.asarray(x), 0))
    assert set(used) == {SCHEDULES[-1]}


def test_a_first_call_never_tunes(table, monkeypatch):
    monkeypatch.setattr(tuning, "measure", None)
    accy.jit(accy.matmul)(normal(96, 128), normal(128, 80))
    assert not table.exists()


@pytest.mark.parametrize("duels", [[False], [True, False]], ids=["alone", "in the program"])
def test_the_best_of_the_field_must_win_again(duels, last_wins):
    last_wins.duels = duels
    assert tune_relu().winner is None and winners.every() == []


def test_noise_is_no_win():
    steady = [100.0, 101, 99, 100, 102, 100, 98, 100, 101]
    assert tuning.beats([0.9 * s for s in steady], steady)
    assert not tuning.beats([0.98 * s for s in steady], steady)
    assert not tuning.beats([60.0, 140, 90, 70, 130, 85, 120, 80, 110], steady)


def test_kernels_in_loops_and_behind_static_arguments_are_found_once(last_wins, capsys):
    def function(x, steps):
        accy.debug_print("once")
        return accy.fori_loop(0, steps, lambda _, x: accy.tanh(accy.tanh(x @ x) @ x), x)

    report = accy.tune(accy.jit(function, static_argnames="steps"), normal(64, 64), steps=3)
    assert [tuned.query.m for tuned in report] == [64] and capsys.readouterr().out == "once\n"
    assert str(report[0].trials[1].schedule) in repr(report)
    assert accy.tune(accy.exp, normal(3)) == []


@k.define(schedule=SCHEDULES[0], candidates=SCHEDULES)
def doubled(out: k.Out, x: k.In):
    for i in k.parallel(out.shape[0]):
        out[i] = 2 * x[i]


def test_a_launched_kernel_is_tuned(compiling, last_wins, monkeypatch):
    def function(x):
        return accy.launch(doubled, accy.spec(x.dtype, x.shape), x)

    x = normal(1000, device=compiling)
    (tuned,) = accy.tune(function, x)
    assert (tuned.target, tuned.winner.schedule) == ("doubled", SCHEDULES[-1])
    used, scheduled = [], type(doubled).scheduled
    monkeypatch.setattr(type(doubled), "scheduled", lambda self, s: used.append(s) or scheduled(self, s))
    np.testing.assert_array_equal(accy.jit(function)(x), 2 * np.asarray(x))
    assert used == SCHEDULES[-1:]


def test_a_wrong_schedule_never_wins(last_wins):
    careless = dataclasses.replace(my_relu, candidates=(*SCHEDULES, k.Schedule(threads=256)))
    c.register(c.Activation, careless, function="relu")
    with pytest.warns(RuntimeWarning, match=r"my_relu with .*256.* gives wrong results"):
        assert "differ" in tune_relu().trials[-1].rejected
    assert relu_schedule() == SCHEDULES[-1]


def changed(**changes):
    return lambda content: json.dumps(json.loads(content) | changes).encode()


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:40],
        lambda content: b"",
        lambda content: bytes(range(256)),
        lambda content: b"[1, 2]",
        lambda content: b"[" * 100000,
        changed(format=0),
        changed(version=99),
        changed(sizes="big"),
        changed(sizes=[0]),
        changed(schedule=None),
    ],
)
def test_a_damaged_or_outdated_table_is_ignored_with_one_warning(damage, table, last_wins):
    winner = tune_relu().winner.schedule
    (path,) = table.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    winners._read.cache_clear()
    with pytest.warns(RuntimeWarning, match="ignores tuning results") as warned:
        assert relu_schedule() == relu_schedule(900) == SCHEDULES[0]
        assert tune_relu().winner.schedule == winner
    assert len(warned) == 1
    with warnings.catch_warnings(action="error"):
        assert relu_schedule() == winner


def test_a_table_cannot_name_a_schedule_that_is_no_candidate(table, last_wins):
    tune_relu()
    (path,) = table.iterdir()
    path.write_bytes(changed(schedule="Schedule(threads=256)")(path.read_bytes()))
    winners._read.cache_clear()
    assert relu_schedule() == SCHEDULES[0]


def test_processes_that_write_at_once_lose_nothing(table):
    script = """if True:
        import sys, accy
        from accy.backends import get_device
        from accy.library import cumulative, winners
        target = get_device("simulator").target
        for power in [*range(1, 20), *range(int(sys.argv[1]), 40, 2)]:
            query = cumulative.Scan("add", accy.float32, 1, 2**power, 1)
            winners.keep(cumulative.FAMILY.descriptors[0], query, target, power)
    """
    command, environment = (
        [sys.executable, "-W", "error", "-c", script],
        {"ACCY_CACHE_DIR": str(table.parent)},
    )
    processes = [subprocess.Popen([*command, first], env=os.environ | environment) for first in ("20", "21")]
    assert [process.wait() for process in processes] == [0, 0]
    assert sorted(int(winner.schedule) for winner in winners.every()) == list(range(1, 40))


def test_real_times_are_reported(compiling):
    (tuned,) = accy.tune(accy.argsort, normal(100, device=compiling))
    assert all(trial.seconds > 0 for trial in tuned.trials)


def test_mistakes_are_named(table, last_wins):
    with pytest.raises(TracingError, match="needs a function"):
        accy.tune(normal(3))
    with pytest.raises(TracingError, match="under jit"):
        accy.jit(lambda x: accy.tune(accy.exp, x))(normal(3))
    table.write_text("a file is in the way")
    with pytest.raises(FileError, match="ACCY_CACHE_DIR"):
        tune_relu()


@pytest.mark.parametrize(
    "descriptor",
    [d for family in FAMILIES for d in family.descriptors if d.example and "gpu" in d.devices],
    ids=lambda descriptor: descriptor.target,
)
def test_the_gpu_candidates_assemble(descriptor, assemble, thorough):
    candidates = catalog.tuned(descriptor.example, descriptor, H100.target).candidates(H100.target)
    for choice in candidates if thorough else candidates[-2:]:
        program = record(
            lambda *nodes, choice=choice: choice.expand(H100.target, nodes), choice.query.operands
        )
        launches = [
            step for step in walk(plan_program(program, H100.target).steps) if isinstance(step, Launch)
        ]
        assert launches
        for kernel in {launch.kernel for launch in launches}:
            assemble(kernel, H100)
