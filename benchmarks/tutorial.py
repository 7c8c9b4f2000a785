"""Runs the code of the kernel tutorial, which is the one place where its kernels are written."""

import re
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "kernel-tutorial.md"


def run(page: Path = PAGE, only: str = "") -> dict[str, Any]:
    """Runs the page's Python blocks in which the pattern `only` is found, and gives the names they define.

    Each keeps its place on the page, so that kernels are read from there and errors point there.
    """
    text, names = page.read_text(encoding="utf-8"), {}
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if re.search(only, block[1]):
            exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), names)
    return names


def kernels() -> dict[str, Any]:
    """The kernels and the functions that launch them, without their tests."""
    return run(only=r"import accy|return accy\.launch")
