"""`accy run`: a saved program, on arrays in NumPy's files."""

import zipfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import accy
from accy.array import pytree
from accy.array.core import Form
from accy.array.saving import replacing
from accy.base import dtypes
from accy.base.errors import FileError
from accy.cli.files import inputs_of, labelled, reporting


def run(
    file: Annotated[Path, typer.Argument(help="A file from Program.save.")],
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", help="NAME=FILE.npy, for each input that `accy inspect` lists."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="The .npz file to write. Without one, results are printed.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or webgpu.")] = "cpu",
) -> None:
    """Run a saved program."""
    with reporting():
        program = accy.load(file)
        forms, pairs = inputs_of(program), [text.partition("=") for text in inputs or ()]
        paths = {name: path for name, _, path in pairs}
        if sorted(name for name, _, path in pairs if path) != sorted(forms):
            wanted = " ".join(f"--input {name}=FILE.npy" for name in forms) or "no --input"
            raise FileError(f"{file} takes {wanted}, but got {' '.join(inputs or ()) or 'none'}")
        arrays = [_read(name, paths[name], form) for name, form in forms.items()]
        arguments = pytree.flatten([*program.arguments.values()])[1].unflatten(arrays)
        results = {name: _storable(x) for name, x in labelled(program.compile(device)(*arguments)).items()}
        if output is None:
            print("".join(f"{name}: {x}\n" for name, x in results.items()), end="")
            return
        # np.savez would take a result named "file" for its own argument.
        with replacing(output) as partial, zipfile.ZipFile(partial, "w") as archive:
            for name, x in results.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, x)


def _read(name: str, path: str, form: Form) -> Any:
    """Floats are rounded to the input's dtype. Any other conversion must lose nothing."""
    try:
        with open(path, "rb") as file:
            values = np.lib.format.read_array(file)
    except ValueError as error:
        raise FileError(f"{path} is not a .npy file of numbers: {error}") from None
    x, dtype = accy.asarray(values), form.type.dtype
    converted = x.astype(dtype)
    if dtype not in dtypes.FLOATS and not np.array_equal(converted, values):
        raise FileError(f"the input {name} is {form}, which cannot hold the {values.dtype} values in {path}")
    if x.ndim != len(form.shape):
        raise FileError(f"the input {name} is {form}, but {path} has the shape {values.shape}")
    return converted.named(*form.names) if form.names else converted


def _storable(x: accy.Array) -> np.ndarray:
    """NumPy's files have no bfloat16, and float32 holds it exactly."""
    return np.asarray(x, np.float32 if x.dtype == dtypes.bfloat16 else None)
