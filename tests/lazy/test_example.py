import runpy
import sys
from pathlib import Path


def test_the_two_layer_network_learns_the_digits(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["two_layer_network.py", "--explain"])
    script = Path(__file__).parents[2] / "examples" / "two_layer_network.py"
    runpy.run_path(str(script), run_name="__main__")
    output = capsys.readouterr().out
    assert output.count("cross_entropy(") == 1
    assert float(output.split("test accuracy ")[1].split()[0]) > 0.96
