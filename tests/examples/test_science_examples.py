import runpy
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_pagerank_finds_the_stationary_distribution(device):
    example = runpy.run_path(str(EXAMPLES / "pagerank.py"))
    web = example["made_up_web"](60, 150, device)
    links = web.to_scipy().toarray()
    expected = np.linalg.solve(np.eye(60) - 0.85 * links / np.maximum(links.sum(0), 1), np.ones(60))
    np.testing.assert_allclose(example["pagerank"](web)[0], expected / expected.sum(), atol=1e-5)


def test_the_particles_condense_and_are_drawn(tmp_path, monkeypatch, capsys):
    path = tmp_path / "drops.svg"
    monkeypatch.setattr("sys.argv", ["particles", "--across=12", "--steps=3000", f"--picture={path}"])
    runpy.run_path(str(EXAMPLES / "particles.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split("touches")[1].split()[0]) > 2.5
    assert len(ElementTree.parse(path).getroot()) == 144
