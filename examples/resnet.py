"""Says what is in a picture, with ResNet-50.

    pip install 'accy[resnet]'
    python examples/resnet.py cat.jpg --device cuda

The network is one compiled function. Each batch norm, ReLU and residual sum runs inside the kernel of the
convolution before it.
"""

import json
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from safetensors.numpy import load_file

import accy
from accy import nn

# How the pictures that it was trained on were prepared.
SHORT_SIDE, CROP = 256, 224
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]))


def load(folder: Path, device: str) -> tuple[dict, dict[str, accy.Array]]:
    config = json.loads((folder / "config.json").read_text())
    form = config.get("model_type"), config.get("layer_type"), config.get("hidden_act")
    if form != ("resnet", "bottleneck", "relu") or any(config[key] for key in config if "downsample" in key):
        raise ValueError(f"{folder} does not hold a ResNet with the bottleneck blocks of ResNet-50")
    weights = {
        name.removeprefix("resnet."): accy.asarray(value, device=device)
        for name, value in load_file(folder / "model.safetensors").items()
        if not name.endswith("num_batches_tracked")
    }
    return config, weights


def layer(weights, name: str, x: accy.Array, stride: int = 1) -> accy.Array:
    """A convolution and its batch norm."""
    filters = weights[f"{name}.convolution.weight"]
    scale, bias, *statistics = (
        weights[f"{name}.normalization.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
    )
    y = nn.conv(x, filters, stride=stride, padding=filters.shape[-1] // 2)
    return nn.batch_norm(y, scale, bias, statistics)[0]


def bottleneck(weights, name: str, x: accy.Array, stride: int) -> accy.Array:
    y = nn.relu(layer(weights, f"{name}.layer.0", x))
    y = nn.relu(layer(weights, f"{name}.layer.1", y, stride))
    if f"{name}.shortcut.convolution.weight" in weights:
        x = layer(weights, f"{name}.shortcut", x, stride)
    return nn.relu(layer(weights, f"{name}.layer.2", y) + x)


@accy.jit(static_argnums=0)
def forward(depths: tuple[int, ...], weights, images: accy.Array) -> accy.Array:
    """The logits of `images`, of shape (batch, 3, height, width)."""
    x = nn.max_pool(nn.relu(layer(weights, "embedder.embedder", images, stride=2)), 3, 2, padding=1)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            name = f"encoder.stages.{stage}.layers.{block}"
            x = bottleneck(weights, name, x, stride=2 if stage > 0 and block == 0 else 1)
    return x.mean(axis=(2, 3)) @ weights["classifier.1.weight"].T + weights["classifier.1.bias"]


def read_picture(path: Path) -> np.ndarray:
    """Its middle, as a batch of one."""
    from PIL import Image, ImageOps

    with Image.open(path) as picture:
        upright = ImageOps.exif_transpose(picture).convert("RGB")
    square = ImageOps.fit(upright, (SHORT_SIDE, SHORT_SIDE), Image.Resampling.BICUBIC)
    pixels = np.asarray(ImageOps.crop(square, (SHORT_SIDE - CROP) // 2), np.float32) / 255
    return ((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)[None]


def main(
    picture: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    model: Annotated[str, typer.Option(help="A name on the hub, or a folder.")] = "microsoft/resnet-50",
    device: Annotated[str, typer.Option(help="Such as cpu or cuda.")] = "cpu",
) -> None:
    """Prints the five likeliest labels for PICTURE."""
    try:
        images = accy.asarray(read_picture(picture), device=device)
    except OSError as error:
        raise typer.BadParameter(str(error)) from None
    config, weights = load(Path(model) if Path(model).is_dir() else download(model), device)
    depths = tuple(config["depths"])

    accy.block_until_ready(forward(depths, weights, images))  # Compiles, outside the timing.
    start = time.perf_counter()
    logits = accy.block_until_ready(forward(depths, weights, images))
    seconds = time.perf_counter() - start
    chances, labels = accy.top_k(nn.softmax(logits[0]), min(5, logits.shape[1]))
    for chance, label in zip(chances.tolist(), labels.tolist(), strict=True):
        print(f"{chance:6.1%}  {config['id2label'][str(label)]}")
    typer.echo(f"{1000 * seconds:.1f} ms on {device}", err=True)


if __name__ == "__main__":
    typer.run(main)
