import numpy as np
import pytest
from typer.testing import CliRunner

import accy
from accy.cli import app, transformer
from accy.cli.demo import encode, language_reference, loss_curve, read_text, train

TINY = transformer.Config(batch=4, context=16, width=32, layers=1)


def test_the_loss_falls_and_the_sample_repeats_the_text(device):
    alphabet, ids = encode("tensor-judg." * 20)
    result = train(ids, TINY, 60, device, lambda done, loss: None)
    assert result.losses[0] > 2
    assert result.losses[-1] < 0.3
    keys = accy.random.split(accy.random.key(0, device=device), 8)
    drawn = accy.jit(transformer.sample)(result.weights, ids[: TINY.context], keys, 0.1)
    assert "".join(alphabet[i] for i in drawn.tolist()) == "or-judg."


def test_the_first_gradients_are_pytorchs(device):
    torch = pytest.importorskip("torch")
    from benchmarks.cases.training import torch_loss

    config, (alphabet, ids) = transformer.Config(), encode(language_reference())
    weights = transformer.initial_weights(config, len(alphabet), np.random.default_rng(0))
    text = ids[: config.batch * (config.context + 1)].reshape(config.batch, -1)
    loss, gradients = accy.jit(accy.value_and_grad(transformer.loss))(
        weights, accy.asarray(text, device=device)
    )

    theirs = accy.tree.map(lambda x: torch.tensor(x, dtype=torch.float64, requires_grad=True), weights)
    expected = torch_loss(torch, transformer.HEAD_SIZE, theirs, torch.tensor(text))
    expected.backward()
    assert float(loss) == pytest.approx(expected.item(), rel=1e-5)
    for gradient, x in zip(accy.tree.leaves(gradients), accy.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(gradient, x.grad, atol=1e-4 * x.grad.abs().max().item())


def test_the_command_prints_a_curve_a_rate_and_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr("accy.cli.demo.Config", lambda: TINY)
    monkeypatch.setattr("accy.cli.demo.SAMPLE_LENGTH", 8)
    (tmp_path / "text").write_text("[/né] 字" * 20, "utf-8")
    result = CliRunner().invoke(app, ["demo", "--text", str(tmp_path / "text"), "--steps", "60"])
    assert result.exit_code == 0, result.output
    for expected in ("140 characters, 7 of them distinct", "Loss: ", "█", "tokens/s", "Sample", "字"):
        assert expected in result.output


def test_the_loss_curve():
    assert list(loss_curve([4, 4, 3, 3, 1, 1], width=3, height=2)) == [" 4.00 │█▄ ", " 2.00 │██▄"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_text_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "text").write_bytes("café\r\nau lait".encode(encoding))
    assert read_text(tmp_path / "text", encoding.removesuffix("-sig"), 1) == "café\nau lait"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "does not exist"),
        (b"", [], "has 0 characters"),
        (b"too short", [], "needs at least 65"),
        (b"caf\xe9 " * 50, [], "name its --encoding"),
        (b"text " * 50, ["--encoding", "klingon"], "unknown encoding"),
        (b"text " * 50, ["--device", "tpu"], "there is no device 'tpu'"),
    ],
)
def test_bad_input_gets_a_message(tmp_path, monkeypatch, content, options, message):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    result = CliRunner().invoke(app, ["demo", "--text", "text", *options])
    assert result.exit_code == 2
    assert message in " ".join(result.output.replace("│", "").split())
