import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import report
from benchmarks.cases import CASES
from benchmarks.run import TOLERANCES, Row, mismatch
from benchmarks.worker import Floor, Prepared, Worker, WorkerError, sample


def prepared(x):
    return Prepared(0, 0, 0, [x.shape], [sample(x)])


def test_the_check_passes_float32_but_not_tf32_or_a_wrong_tail():
    a, b = np.random.default_rng(0).standard_normal((2, 300, 300), np.float32)
    answer = prepared(a.astype(float) @ b)

    def fault(x):
        return mismatch(prepared(x), answer, TOLERANCES["float32"])

    assert fault(a @ b) is None
    assert fault(a.astype(np.float16).astype(np.float32) @ b).startswith("wrong in")  # TF32's ten bits.
    assert fault(np.append((a @ b).ravel()[:-1], np.nan).reshape(a.shape)).startswith("wrong in")
    assert "shapes" in fault((a @ b)[:-1])


def test_ratio_and_share():
    libraries = {
        "accy": {"seconds": 2.0},
        "jax": {"seconds": 3.0},
        "torch": {"seconds": 5.0},
        "numpy": {"error": "?"},
    }
    row = Row("product", (1, 1, 1), libraries, bytes=10, flops=100)
    assert report.ratio(row) == 1.5
    assert report.share(row, {"copy": 10, "float32": 1000}) == 0.5
    assert report.share(row, {"copy": 100, "float32": 200}) == 0.25


def test_random_sizes_lie_between_small_and_large():
    drawn = {CASES["softmax"].lengths("random", "cpu", random.Random(seed)) for seed in range(20)}
    assert len(drawn) == 20
    assert all(64 <= rows <= 4096 and 256 <= columns <= 4096 for rows, columns in drawn)


def test_a_worker_comes_back_after_an_error_or_a_crash():
    worker = Worker("numpy", "cpu", None, timeout=60, floor=Floor())
    try:
        with pytest.raises(WorkerError, match="negative dimensions"):
            worker.ask("prepare", "softmax", (-1, 3))
        worker.process.kill()
        with pytest.raises(WorkerError, match="crashed"):
            worker.ask("measure", 0)
        assert worker.ask("prepare", "softmax", (2, 3)).shapes == [(2, 3)]
    finally:
        worker.close()


def test_accy_alone_against_a_saved_run(tmp_path):
    rows = [
        {"case": "copy", "lengths": [1], "libraries": {"numpy": {"seconds": 1.0}}, "bytes": 10**9},
        {"case": "softmax", "lengths": [3, 5], "libraries": {"jax": {"seconds": 7.0, "first_call": 9.0}}},
    ]
    saved, new = tmp_path / "saved.json", tmp_path / "new.json"
    saved.write_text(json.dumps({"device": "cpu", "seed": 0, "rows": rows}))
    options = ["softmax", "--size", "3x5", "--seconds", "0", "--against", saved, "--json", new]
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-m", "benchmarks", *options], cwd=root, text=True)
    libraries = json.loads(new.read_text())["rows"][-1]["libraries"]
    assert set(libraries) == {"accy", "jax"}
    assert f"{7 / libraries['accy']['seconds']:.2f}×" in output
    assert "7 s (9 s)" in output
