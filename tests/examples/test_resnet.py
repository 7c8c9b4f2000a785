import numpy as np
import pytest

from examples import resnet

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")


def compare(folder, images, device):
    """Checks the logits against the transformers library's, and gives the label that it picks."""
    theirs = transformers.ResNetForImageClassification.from_pretrained(folder).eval()
    with torch.no_grad():
        expected = theirs(torch.tensor(images)).logits
    config, weights = resnet.load(folder, device)
    np.testing.assert_allclose(resnet.forward(tuple(config["depths"]), weights, images), expected, atol=2e-4)
    return theirs.config.id2label[expected[0].argmax().item()]


def test_a_small_random_model(device, tmp_path):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 96], depths=[2, 1], num_labels=7)
    model = transformers.ResNetForImageClassification(config)
    for (
        name,
        values,
    ) in model.state_dict().items():  # Batch norms start as the identity, which hides mistakes.
        if "normalization" in name and values.ndim:
            values += 0.3 * torch.rand_like(values)
    model.save_pretrained(tmp_path)
    compare(tmp_path, np.random.default_rng(0).normal(size=(3, 3, 45, 38)).astype("f"), device)


def test_resnet50(device, thorough, tmp_path, capsys):
    if device == "reference" and not thorough:
        pytest.skip("slow on the reference device; pass --thorough")
    image = pytest.importorskip("PIL.Image")
    try:
        folder = resnet.download("microsoft/resnet-50")
    except OSError as error:
        pytest.skip(f"needs the Hugging Face hub: {error}")
    image.effect_mandelbrot((400, 300), (-2, -1, 1, 1), 50).save(path := tmp_path / "picture.png")
    label = compare(folder, resnet.read_picture(path), device)
    resnet.main(path, str(folder), device)
    assert capsys.readouterr().out.splitlines()[0].endswith(label)
