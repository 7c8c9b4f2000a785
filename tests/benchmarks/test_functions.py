import ast
import inspect

import accy
from accy.array.functions.indexing import At
from benchmarks.cases import CASES
from benchmarks.cases.functions import TABLE
from benchmarks.run import TOLERANCES, mismatch
from benchmarks.worker import Bench

# They move no elements, only move them between devices, or have cases that are not lines of the table.
EXCUSED = """asarray block_until_ready broadcast_shapes can_cast finfo from_dlpack iinfo isdtype issubdtype
    to_device adamw sgd warmup_cosine"""
SUBJECTS = ("accy.array.functions", "accy.linalg", "accy.nn", "accy.optim", "accy.random")


def test_every_public_function_is_timed():
    timed = [getattr(accy, name, None) or getattr(accy.optim, name) for name in EXCUSED.split()]
    nodes = [node for function in TABLE.values() for node in ast.walk(ast.parse(function.expression))]
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name("linalg" | "random" | "optim" as subject), name):
                timed.append(getattr(getattr(accy, subject), name))
            case ast.Attribute(attr=name):
                timed.append(getattr(At, name, None))
            case ast.Name(name):
                timed.append(getattr(accy, name, None) or getattr(accy.nn, name, None))
    missing = [
        f"{home.__name__}.{name}"
        for home in (accy, accy.linalg, accy.nn, accy.optim, accy.random, At)
        for name, x in inspect.getmembers(home, inspect.isfunction)
        if x.__module__.startswith(SUBJECTS) and name[0] != "_" and x not in timed
    ]
    assert not missing


def test_lines_agree_with_numpy(thorough):
    names = [name for name, function in TABLE.items() if function.answer == "numpy.host"]
    for name in names if thorough else names[::80]:
        answer = Bench("numpy", "cpu").prepare(f"eager_{name}", CASES[f"eager_{name}"].small, exact=True)
        found = Bench("accy.eager", "cpu").prepare(f"eager_{name}", CASES[f"eager_{name}"].small)
        assert mismatch(found, answer, TOLERANCES["float32"]) is None, name
