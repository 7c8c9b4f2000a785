"""`accy run`: a saved program, on arrays in NumPy's files."""

import zipfile
from pathlib import Path
from tokenize import TokenError
from typing import Annotated, Any

import numpy as np
import typer

import accy
from accy.array import pytree
from accy.array.core import Form
from accy.array.saving import replacing
from accy.base import dtypes
from accy.base.errors import FileError
from accy.base.records import MALFORMED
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
        forms = inputs_of(program)
        paths = _paths(file, list(forms), inputs or [])
        if output and (output.suffix == ".npy" or output.resolve() in map(Path.resolve, (file, *paths))):
            raise FileError(f"the output must be a .npz file other than those that are read, but is {output}")
        arrays = [_read(name, path, form) for (name, form), path in zip(forms.items(), paths, strict=True)]
        arguments = pytree.flatten([*program.arguments.values()])[1].unflatten(arrays)
        results = {name: _storable(x) for name, x in labelled(program.compile(device)(*arguments)).items()}
        if output:
            _write(output, results)
        else:
            print("".join(f"{name}: {x}\n" for name, x in results.items()), end="")


def _paths(file: Path, names: list[str], options: list[str]) -> list[Path]:
    """The file for each name. A name may itself hold an `=`, so the longest that fits is meant."""
    found = {}
    for text in options:
        name = max((x for x in names if text.startswith(f"{x}=")), key=len, default=None)
        if name is not None and (path := text.removeprefix(f"{name}=")):
            found[name] = Path(path)
    if not len(found) == len(names) == len(options):
        wanted = " ".join(f"--input {name}=FILE.npy" for name in names) or "no --input"
        raise FileError(f"{file} takes {wanted}, but got {' '.join(options) or 'none'}")
    return [found[name] for name in names]


def _write(path: Path, results: dict[str, np.ndarray]) -> None:
    """np.savez would take a result named "file" for its own argument."""
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, x in results.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, x)


def _read(name: str, path: Path, form: Form) -> Any:
    """Floats are rounded to the input's dtype. Any other conversion must lose nothing."""
    try:
        with path.open("rb") as file:
            values = np.lib.format.read_array(file)
            if file.read(1):  # Several arrays, or a copy that was made as text and has gained bytes.
                raise ValueError("it goes on after its array")
        x, dtype = accy.asarray(values), form.type.dtype
    except (TokenError, SyntaxError, *MALFORMED) as error:  # NumPy parses the header as Python.
        raise FileError(
            f"{path} is not a .npy file of numbers, as numpy.save writes: {error.args[0]}"
        ) from None
    converted = x.astype(dtype)
    if dtype not in dtypes.FLOATS and not np.array_equal(converted, values):
        raise FileError(f"the input {name} is {form}, which cannot hold the {values.dtype} values in {path}")
    if x.ndim != len(form.shape):
        raise FileError(f"the input {name} is {form}, but {path} has the shape {values.shape}")
    return converted.named(*form.names) if form.names else converted


def _storable(x: accy.Array) -> np.ndarray:
    """NumPy's files have no bfloat16, and float32 holds it exactly."""
    return np.asarray(x, np.float32 if x.dtype == dtypes.bfloat16 else None)
