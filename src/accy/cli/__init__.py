"""The `accy` command. Each subcommand is a module here."""

import sys

import typer

from accy.cli import catalog, demo, export, info, inspect, run, tune

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.command()(run.run)
app.command()(inspect.inspect)
app.command()(export.export)
app.command()(info.info)
app.add_typer(info.cache, name="cache")
app.command()(catalog.catalog)
app.command(context_settings={"allow_interspersed_args": False})(tune.tune)


@app.callback()
def main() -> None:
    """A tensor compiler: NumPy-style Python to fused kernels for CPUs and GPUs."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
