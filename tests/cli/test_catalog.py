from typer.testing import CliRunner

from accy import catalog
from accy.cli import app
from accy.library import winners
from accy.library.catalog import FAMILIES


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_catalog_lists_every_family_kernel_and_schedule():
    result = run("catalog")
    assert result.exit_code == 0
    assert all(f"\n{family.name} " in result.output for family in FAMILIES)
    assert all(f" {entry.target} v{entry.version} " in result.output for entry in catalog.entries())
    for schedule in catalog.select(catalog.Scan("add", "float32", 1, 2**22, 1)).schedules:
        assert f"cpu: {schedule}\n" in result.output


def test_catalog_lists_one_family():
    assert "chunked_scan" in run("catalog", "scan").output
    assert "chunked_scan" not in run("catalog", "sort").output
    assert run("catalog", "scam").exit_code == 2


def test_tune_runs_a_script_with_its_own_arguments(tmp_path, monkeypatch):
    monkeypatch.setattr(winners, "folder", lambda: tmp_path / "tuning")
    script = tmp_path / "script.py"
    script.write_text("import sys, accy\naccy.cumsum(accy.ones((4, int(sys.argv[2]))), 1)\nsys.exit(0)")
    result = run("tune", script, "--length", 300)
    assert result.exit_code == 0
    assert "chunked_scan for Scan(combine=add, dtype=float32, outer=4, length=300, inner=1)" in result.output


def test_tune_refuses_what_it_cannot_use(tmp_path):
    for arguments in (
        ["--device", "tpu"],
        ["--device", "reference"],
        ["--dtype", "real"],
        [tmp_path / "no.py"],
    ):
        assert run("tune", *arguments).exit_code == 2
