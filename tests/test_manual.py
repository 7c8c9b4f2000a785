import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in path.read_text()
]
RUN_ELSEWHERE = ("catalog.md", "kernel-tutorial.md", "kernels.md")
NEEDS = {"pytorch.md": "torch"}


@pytest.mark.parametrize(
    "page", [path for path in PAGES if path.name not in RUN_ELSEWHERE], ids=lambda path: path.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    """They are run from a file, as kernels are read from their source."""
    if page.name in NEEDS:
        pytest.importorskip(NEEDS[page.name])
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    runpy.run_path(str(script))
