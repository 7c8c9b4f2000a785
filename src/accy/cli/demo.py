"""`accy demo`: trains a character transformer, then prints its loss curve, its speed and a sample."""

import functools
import time
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.console import Console
from rich.panel import Panel
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

import accy
from accy.base.errors import DeviceError
from accy.cli import transformer
from accy.cli.transformer import Config, Weights

PEAK_RATE = 3e-3
TEMPERATURE = 0.7
SAMPLE_LENGTH = 400
STEPS_PER_REPORT = 20  # Reading a loss waits for the device, so it is not done at every step.


@dataclass(frozen=True)
class Training:
    weights: Weights
    losses: list[float]
    first_step: float
    """Seconds, with tracing and compiling."""
    later_steps: float


def language_reference() -> str:
    """The prose of the Python language reference, which the standard library holds for `help`."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(lines.split()) for topic in topics.values() for lines in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(text for text in paragraphs if text[:1].isupper() and text.endswith(".")))


def read_text(path: Path, encoding: str, least: int) -> str:
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding)).removeprefix("\N{BYTE ORDER MARK}")
    except (UnicodeError, LookupError) as error:
        raise typer.BadParameter(f"cannot read {path} ({error}); name its --encoding") from None
    if len(text) < least:
        raise typer.BadParameter(f"{path} has {len(text)} characters, but training needs at least {least}")
    return text


def encode(text: str) -> tuple[list[str], np.ndarray]:
    """The distinct characters, and the text as indices into them."""
    points, ids = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    return list(map(chr, points)), ids


def train(
    ids: np.ndarray, config: Config, steps: int, device: str, report: Callable[[int, float], None]
) -> Training:
    rng = np.random.default_rng(0)
    weights = transformer.initial_weights(config, int(ids.max()) + 1, rng)
    weights = accy.tree.map(functools.partial(accy.asarray, device=device), weights)
    optimizer = accy.optim.adamw(accy.optim.warmup_cosine(PEAK_RATE, steps // 20, steps), b2=0.95)
    state = weights, optimizer.init(weights)
    step = accy.jit(functools.partial(transformer.train_step, optimizer), donate_argnums=0)
    windows = np.lib.stride_tricks.sliding_window_view(ids, config.context + 1)

    losses, times = [], [time.perf_counter()]
    for done in range(1, steps + 1):
        state, loss = step(state, windows[rng.integers(len(windows), size=config.batch)])
        losses.append(loss)
        if done in (1, steps) or done % STEPS_PER_REPORT == 0:
            report(done, float(loss))
            times.append(time.perf_counter())
    return Training(state[0], list(map(float, losses)), times[1] - times[0], times[-1] - times[1])


def loss_curve(losses: list[float], width: int = 60, height: int = 8) -> Iterator[str]:
    """The rows of a bar chart, from the top."""
    means = np.array([part.mean() for part in np.array_split(np.array(losses), min(width, len(losses)))])
    row_height = (means.max() or 1) / height
    for row in reversed(range(height)):
        eighths = np.clip(np.rint((means / row_height - row) * 8), 0, 8).astype(int)
        yield f"{(row + 1) * row_height:5.2f} │" + "".join(" ▁▂▃▄▅▆▇█"[n] for n in eighths)


def demo(
    device: Annotated[str, typer.Option(help="Where to train, such as cpu, cuda or webgpu.")] = "cpu",
    text: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="Text to learn, in place of Python's language reference."
        ),
    ] = None,
    encoding: Annotated[str, typer.Option(help="The encoding of the text file.")] = "utf-8",
    steps: Annotated[int, typer.Option(min=2, help="How many training steps to take.")] = 1500,
) -> None:
    """Train a small character transformer, then print its loss curve, its speed and a sample."""
    console, config = Console(highlight=False), Config()
    alphabet, ids = encode(read_text(text, encoding, config.context + 1) if text else language_reference())
    try:
        prompt = accy.asarray(ids[: config.context], device=device)
    except DeviceError as error:
        raise typer.BadParameter(error.args[0], param_hint="--device") from None
    console.print(f"Training on {len(ids):,} characters, {len(alphabet)} of them distinct, on {device}.")

    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    with Progress(*columns, console=console, refresh_per_second=4) as progress:
        task = progress.add_task("compiling", total=steps)

        def report(done: int, loss: float) -> None:
            progress.update(task, completed=done, description=f"loss {loss:.2f}")

        result = train(ids, config, steps, device, report)

    parameters = sum(x.size for x in accy.tree.leaves(result.weights))
    rate = (steps - 1) * config.batch * config.context / result.later_steps
    final = np.mean(result.losses[-(steps // 50 + 1) :])
    curve = Text("\n".join(loss_curve(result.losses)), "cyan")
    console.print(Panel.fit(curve, title=f"Loss: {result.losses[0]:.2f} to {final:.2f}"))
    console.print(f"[bold]{rate:,.0f} tokens/s[/] with {parameters:,} parameters.")
    console.print(f"The first step, with its compile, took {result.first_step:.1f} s.")
    keys = accy.random.split(accy.random.key(0, device=device), SAMPLE_LENGTH)
    drawn = accy.jit(transformer.sample)(result.weights, prompt, keys, TEMPERATURE)
    shown = [x if x.isprintable() or x.isspace() else "\N{REPLACEMENT CHARACTER}" for x in alphabet]
    console.print(Panel(Text("".join(shown[i] for i in drawn.tolist())), title="Sample"))
