import re
import runpy
from pathlib import Path

from accy.library import winners
from accy.library.catalog import FAMILIES

MANUAL = (Path(__file__).parents[2] / "docs/catalog.md").read_text()


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(winners, "folder", lambda: tmp_path / "tuning")
    (tmp_path / "manual.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)))
    runpy.run_path(str(tmp_path / "manual.py"))
    assert "my_silu for Activation" in capsys.readouterr().out


def test_every_query_has_a_row():
    assert [f.name for f in FAMILIES if f"\n| `{f.query.__name__}` |" not in MANUAL] == []
