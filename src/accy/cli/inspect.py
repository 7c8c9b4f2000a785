"""`accy inspect`: what a saved program takes, gives and does."""

from pathlib import Path
from typing import Annotated

import typer

import accy
from accy.cli.files import inputs_of, labelled, reporting


def inspect(file: Annotated[Path, typer.Argument(help="A file from Program.save.")]) -> None:
    """Show a saved program's inputs, outputs and ops."""
    with reporting():
        program = accy.load(file)
    for title, forms in (("inputs", inputs_of(program)), ("outputs", labelled(program.results))):
        print(f"{title}:")
        for name, form in forms.items():
            print(f"  {name}: {form}")
    print(program)
