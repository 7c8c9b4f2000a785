from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import accy
from accy.cli import app

X = np.arange(6.0).reshape(3, 2)
EXTRA = "--input extra.gain=two.npy --input extra.at=two.npy"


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
    np.save("complex", 1j * X)
    Path("twice.npy").write_bytes(2 * Path("x.npy").read_bytes())
    Path("torn.npy").write_bytes(Path("x.npy").read_bytes().replace(b"}", b" ", 1))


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


def test_names_and_paths_may_hold_an_equals_sign():
    accy.trace(lambda d: d["lr"] - d["lr=1"], {"lr": 1, "lr=1": 1}).save("model")
    np.save("n=5", 5)
    assert run("run model --input d.lr=n=5.npy --input d.lr=1=two.npy").output == "result: 3\n"


def test_export_replaces_only_a_loader_of_its_own():
    assert [run("export model").exit_code for _ in range(2)] == [0, 0]
    Path("model.mjs").write_text("// The user's script.")
    assert "choose an --output" in run("export model").output
    assert Path("model.mjs").read_text() == "// The user's script."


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
        (f"run model --input x=torn.npy {EXTRA}", "torn.npy is not a .npy"),
        (f"run model --input x=twice.npy {EXTRA}", "goes on after its array"),
        (f"run model --input x=complex.npy {EXTRA}", "complex.npy is not a .npy"),
        (f"run model --input x=x.npy --input x=x.npy {EXTRA}", "takes --input"),
        (f"run model --input x=x.npy {EXTRA} --output ./model", "other than those that are read"),
        (f"run model --input x=x.npy {EXTRA} --output out.npy", "must be a .npz file"),
        (f"run model --input x=x.npy {EXTRA} --output .", "is a folder"),
        ("export model --output .", "is a folder"),
        ("run x.npy", "not a whole safetensors file"),
        ("inspect missing", "No such file"),
    ],
)
def test_mistakes_are_explained(line, cause):
    result = run(line)
    assert result.exit_code == 1
    assert cause in result.output
