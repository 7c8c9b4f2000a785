import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def output_of(capsys):
    def run(name):
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def numbers(line):
    return [float(text) for text in re.findall(r"\d+\.\d+", line)]


def test_tone_frequency(output_of):
    true, recovered = numbers(output_of("tone_frequency.py"))
    assert recovered == pytest.approx(true, abs=0.05)


def test_fit_ode(output_of):
    true, fitted = map(numbers, output_of("fit_ode.py").splitlines()[-2:])
    assert fitted == pytest.approx(true, rel=0.02)


def test_count_flops(output_of):
    forward = 100 * 2 * 32 * 256 * 256
    assert re.findall(r"products +(\S+)", output_of("count_flops.py")) == [f"{forward:,}", f"{3 * forward:,}"]
