import json
import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import accy
from accy.array import tracing
from accy.base.elementwise import ELEMENTWISE
from accy.cli import app
from accy.cli.export import to_wasm
from accy.transforms.rewrite import substituted
from benchmarks.wasm import Host
from tests.array.transforms.test_saved import FILES, X
from tests.random_programs.comparison import disagreement
from tests.random_programs.generator import random_case


def exported(function, *arrays):
    return Host(to_wasm(accy.trace(function, *arrays)))(*arrays)


def test_random_programs_agree_with_the_reference(thorough):
    for seed in range(3000 if thorough else 40):
        case = random_case(seed, largest=20_000)
        program = substituted(case.program, case.symbols)
        results = exported(lambda *xs: tracing.apply(program, xs), *case.arguments)  # noqa: B023
        assert disagreement(case, results) is None, seed


def test_no_maths_needs_a_library():
    names = [
        name for name, row in ELEMENTWISE.items() if np.dtype(float) in row.dtypes and hasattr(accy, name)
    ]

    def every_function(x):
        return [getattr(accy, name)(*[x] * ELEMENTWISE[name].arity) for name in names]

    for x in (np.linspace(0.1, 0.9, 7, dtype=dtype) for dtype in (np.float32, np.float64)):
        with accy.default_device("reference"):
            assert_allclose(exported(every_function, x), every_function(x), rtol=1e-5)


def test_float16_converts_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        between = (halves[:-1].astype(np.float32) + halves[1:]) / 2
        floats = np.concatenate([between, np.nextafter(between, 0), np.float32([65519, 65520, 1e-8, 1e9])])
        wanted = halves.astype(np.float32), floats.astype(np.float16)
    got = exported(lambda h, f: (h.astype(accy.float32), f.astype(accy.float16)), halves, floats)
    accy.tree.map(assert_array_equal, tuple(got), wanted)


@pytest.mark.parametrize(("name", "arguments"), [("everything", (np.tile(X, (5, 1)), 1)), ("library", (X,))])
def test_saved_programs_run(name, arguments):
    program = accy.load(FILES / f"{name}-1.safetensors")
    for got, wanted in zip(
        Host(to_wasm(program))(*arguments), accy.tree.leaves(program(*arguments)), strict=True
    ):
        assert_allclose(got, wanted, rtol=2e-5, atol=2e-6)


def test_a_length_of_zero_launches_nothing():
    program = accy.trace(lambda x: (accy.sort(x, axis=0), (2 * x).sum(0)), accy.spec(accy.float32, ("n", 3)))
    ordered, total = Host(to_wasm(program))(np.ones((0, 3), np.float32))
    assert (ordered.shape, total.tolist()) == ((0, 3), [0, 0, 0])


def test_a_print_is_refused():
    with pytest.raises(RuntimeError, match="debug_print"):
        to_wasm(accy.trace(lambda x: accy.debug_print("{}", x), 1.0))


SCRIPT = """
const program = await (await import(process.argv[1])).default();
const attempt = (inputs) => {
  try { return Object.values(program(inputs)).map(({ data, shape }) => [[...data], shape]); }
  catch (error) { return error.message; }
};
const x = { data: [1, 2, 3, 4, 5, 6], shape: [3, 2] };
const calls = [{ x, at: 2 }, { x, at: 3 }, { x, at: 0.5 }, { x }, { x: x.data, at: 0 }];
calls.push({ x: { data: [[1], [2, 3]], shape: [1, 2] }, at: 0 }, { x: { shape: [3, 2] }, at: 0 });
console.log(JSON.stringify(calls.map(attempt)));
"""


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_the_loader_runs_in_node(tmp_path):
    weights, path = accy.asarray([[1.0, 0, 1], [0, 1, 1]]), tmp_path / 'a "model" #1.safetensors'
    rows = accy.spec(accy.float32, ("*/\n", 2))
    accy.trace(lambda x, at: [x @ weights, x[at]], rows, accy.spec(accy.int32, ())).save(path)
    assert CliRunner().invoke(app, ["export", str(path), "--target", "wasm"]).exit_code == 0
    command = ["node", "--input-type=module", "-e", SCRIPT, path.with_suffix(".mjs").as_uri()]
    good, *errors = json.loads(subprocess.check_output(command))
    assert good == [[[1, 2, 3, 3, 4, 7, 5, 6, 11], [3, 3]], [[5, 6], [2]]]
    causes = (
        "test_export.py",
        "cannot hold",
        "missing",
        "must have the shape",
        "of numbers",
        "must be a number",
    )
    for error, cause in zip(errors, causes, strict=True):
        assert cause in error
