"""`accy tune`: tunes the kernels that a script runs, or those of some common problems."""

import runpy
import sys
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import accy
from accy.base.errors import DeviceError, DTypeError


def tune(
    script: Annotated[
        Path | None,
        typer.Argument(
            exists=True, dir_okay=False, help="A Python script to run. By default, common problems."
        ),
    ] = None,
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own arguments.")] = None,
    device: Annotated[str, typer.Option(help="The default device.")] = "cpu",
    dtype: Annotated[str, typer.Option(help="The dtype of the common problems.")] = "float32",
) -> None:
    """Time the candidate schedules of kernels, check each, and keep those that beat their defaults."""
    from accy.library import winners

    try:
        accy.zeros((), dtype=dtype, device=device)
        if device == "reference":
            raise DeviceError("the reference device has no kernels to tune")
    except (DeviceError, DTypeError) as error:
        raise typer.BadParameter(error.args[0]) from None
    with accy.default_device(device):
        report = accy.tune(_run_script, script, arguments or []) if script else accy.tune(_common, dtype)
    kept = sum(tuned.winner is not None for tuned in report)
    print(f"{report}\n\n{kept} of {len(report)} beat their defaults, and are kept in {winners.folder()}")


def _run_script(script: Path, arguments: list[str]) -> None:
    """Runs it as `python script arguments` would."""
    saved = sys.argv, sys.path
    sys.argv, sys.path = [str(script), *arguments], [str(script.resolve().parent), *sys.path]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    finally:
        sys.argv, sys.path = saved


def _common(dtype: str) -> None:
    def random(*shape: int) -> accy.Array:
        return accy.asarray(np.random.default_rng(0).normal(0, 4, shape)).astype(dtype)

    for n in (256, 1024, 2048):
        accy.jit(accy.matmul)(random(n, n), random(n, n))
    for shape in ((1, 2**22), (2048, 2048)):
        accy.jit(lambda x: accy.cumulative_sum(x, axis=1))(random(*shape))
        accy.jit(accy.argsort)(random(*shape))
    accy.jit(lambda x: accy.nn.attention(x, x, x, causal=True))(random(2, 8, 1024, 64) / 4)
