"""The commands that the README names."""

import json
import re

import jax
from harness import run_python

import jaxnorm
from jaxnorm import __main__ as self_check

KERNELS = "cuda" if jax.default_backend() == "gpu" else "cpu"


def test_the_self_check_covers_every_function():
    printed = run_python("-m", "jaxnorm").stdout
    for name in set(filter(str.islower, jaxnorm.__all__)) - {
        "accelerate",
        "explain",
        "export_checks",
    }:
        assert re.search(rf"^{name} +{KERNELS} .* ok ", printed, re.MULTILINE), printed


def test_the_self_check_fails_on_a_wrong_result(monkeypatch, capsys):
    right = jaxnorm.rms_norm
    monkeypatch.setattr(jaxnorm, "rms_norm", lambda *a, **k: right(*a, **k) * 1.0001)
    monkeypatch.setattr(
        self_check, "CHECKS", [c for c in self_check.CHECKS if c.name == "rms_norm"]
    )
    assert self_check.main() == 1
    assert re.search("rms_norm .* FAILED", capsys.readouterr().out)


def test_the_demo_learns_on_the_kernels():
    printed = run_python("examples/demo.py", "--steps", 20).stdout
    losses = [
        [*map(float, pair)]
        for pair in re.findall(r"^ *\d+ +([\d.]+) +([\d.]+)", printed, re.MULTILINE)
    ]
    (first, _), (stock, ours) = losses[0], losses[-1]
    assert ours < first - 0.5
    assert abs(ours - stock) < 0.1
    assert re.search(rf"layer_norm_backward .* {KERNELS}", printed)


def test_the_benchmark_writes_its_three_reports(tmp_path):
    arguments = "--shape", "rms_norm:33x100", "--peers", "xla", "--output", tmp_path
    run_python("-m", "benchmarks", *arguments)
    (result,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert result["shape"] == [33, 100]
    assert all(
        result["seconds"][who][mode] > 0
        for who in ("limit", "jaxnorm", "xla")
        for mode in ("forward", "training")
    )
    assert "rms_norm" in (tmp_path / "results.md").read_text()
    assert "<svg" in (tmp_path / "results.svg").read_text()
