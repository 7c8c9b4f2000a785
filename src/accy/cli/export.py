"""`accy export`: a saved program as a WebAssembly module, with a loader for JavaScript."""

import json
import urllib.parse
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import accy
from accy.array import tracing
from accy.array.core import Form, to_numpy
from accy.array.saving import replacing
from accy.base.errors import FileError
from accy.base.extents import Extent
from accy.base.records import write_extent
from accy.cli.files import inputs_of, labelled, reporting


def export(
    file: Annotated[Path, typer.Argument(help="A file from Program.save.")],
    target: Annotated[Literal["wasm"], typer.Option()] = "wasm",
    output: Annotated[Path | None, typer.Option(help="The .wasm file. By default it is beside FILE.")] = None,
) -> None:
    """Compile a saved program for hosts that have no Python. The loader is a .mjs file beside the output."""
    with reporting():
        program, path = accy.load(file), output or file.with_suffix(".wasm")
        loader = path.parent / f"{path.stem}.mjs"
        script = resources.files("accy.backends.wasm").joinpath("loader.js").read_bytes()
        if len({x.resolve() for x in (file, path, loader)}) < 3:
            raise FileError(f"{file}, {path} and {loader} must be three different files; choose an --output")
        if loader.exists() and not loader.read_bytes().startswith(script.splitlines()[0]):
            raise FileError(f"{loader} is in the way, and is not a loader; move it, or choose an --output")
        script = script.replace(b"MODULE_FILE", json.dumps(urllib.parse.quote(path.name)).encode())
        for to, content in ((path, to_wasm(program)), (loader, script)):
            with replacing(to) as partial:
                partial.write_bytes(content)
    print(f"wrote {path} and {loader}")


def to_wasm(program: accy.Program) -> bytes:
    from accy.backends.wasm import module
    from accy.compiler.pipeline import plan_program

    recorded, inputs, outputs = program._recorded, inputs_of(program), labelled(program.results)
    plan = plan_program(recorded.program, module.TARGET)
    built = module.build(plan, [x.type.nbytes for x in inputs.values()], [*map(to_numpy, recorded.captured)])
    guards = program._guards | {(e, False): True for e in tracing.requirements(recorded.program)}
    layout = {
        "symbols": [*map(write_extent, plan.symbols)],
        "guards": [[write_extent(e), strict, outcome] for (e, strict), outcome in guards.items()],
        "inputs": _described(inputs, built.arguments),
        "outputs": _described(outputs, built.results),
        "stack": module.STACK,
        "end": write_extent(built.end),
        "errors": [str(error()) for error in plan.errors],
    }
    sections = {"accy.layout": json.dumps(layout).encode(), "accy.constants": built.constants}
    return built.code + b"".join(module.custom_section(*section) for section in sections.items())


def _described(forms: dict[str, Form], addresses: Sequence[Extent]) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "dtype": str(x.type.dtype),
            "shape": [*map(write_extent, x.shape)],
            "at": write_extent(at),
        }
        for (name, x), at in zip(forms.items(), addresses, strict=True)
    ]
