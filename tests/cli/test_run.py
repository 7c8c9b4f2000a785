import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import accy
from accy.cli import app

X = np.arange(6.0).reshape(3, 2)


def run(line):
    return CliRunner().invoke(app, line.split())


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def model(x, extra):
        return {"file": x.sum("row") * extra["gain"], "rest": [x.astype(accy.bfloat16)[{"row": extra["at"]}]]}

    rows = accy.spec(accy.float32, {"row": "n", "column": 2})
    accy.trace(model, rows, {"gain": 1.0, "at": accy.spec(accy.int8, ())}).save("model")
    for name, x in {"x": np.asfortranarray(X.astype(">f8")), "two": 2, "big": 300, "objects": [None]}.items():
        np.save(name, x)


def test_inspect_names_the_inputs_and_outputs():
    output = run("inspect model").output
    assert "  x: float32[row=n, column=2]\n" in output
    assert "  extra.at: int8[]\n" in output
    assert "  rest.0: bfloat16[column=2]\n" in output
    assert "reduce(" in output


def test_run_writes_or_prints_the_results():
    line = "run model --input extra.gain=two.npy --input x=x.npy --input extra.at=two.npy"
    assert run(f"{line} --output out.npz").exit_code == 0
    with np.load("out.npz") as results:
        assert_allclose(results["file"], 2 * X.sum(0))
        assert_allclose(results["rest.0"], X[2])
    assert "file: [12. 18.]" in run(line).output


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run model --input x=x.npy", "--input extra.at=FILE.npy"),
        (
            "run model --input x=two.npy --input extra.gain=two.npy --input extra.at=two.npy",
            "has the shape ()",
        ),
        ("run model --input x=x.npy --input extra.gain=two.npy --input extra.at=big.npy", "cannot hold"),
        ("run model --input x=model --input extra.gain=two.npy --input extra.at=two.npy", "not a .npy file"),
        ("run model --input x=objects.npy --input extra.gain=two.npy --input extra.at=two.npy", "not a .npy"),
        ("run x.npy", "not a whole safetensors file"),
        ("inspect missing", "No such file"),
    ],
)
def test_mistakes_are_explained(line, cause):
    result = run(line)
    assert result.exit_code == 1
    assert cause in result.output
