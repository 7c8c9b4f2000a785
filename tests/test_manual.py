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


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/make_api.py"))
    assert script["page"]() == script["PAGE"].read_text("utf-8"), "run docs/make_api.py"


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([\w./-]+\.\w+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
