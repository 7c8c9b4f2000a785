"""Runs the `accy` command as `python -m accy`."""

from accy.cli import app

app(prog_name="accy")
