"""The code in docs/multi_device.md, and the example that it names."""

import re

import pytest
from harness import ROOT, run_python


def test_the_page(tmp_path):
    page = (ROOT / "docs" / "multi_device.md").read_text(encoding="utf-8")
    script = tmp_path / "example.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    printed = run_python(script, **settings).stdout
    assert printed == "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL))


@pytest.mark.exhaustive
def test_the_example_trains_on_a_mesh_as_on_one_device():
    text = run_python("examples/multi_device.py", JAX_PLATFORMS="cpu").stdout
    losses = re.findall(r"mesh (\S+), one device (\S+)", text)
    sharded, single = ([*map(float, run)] for run in zip(*losses, strict=True))
    assert len(sharded) == 9
    assert sharded == pytest.approx(single, 1e-3)
    assert sharded[-1] < 0.6 * sharded[0]
    assert re.search(r"^collectives in one step: \d+ x all-reduce$", text, re.MULTILINE), text
    routes = re.findall(r"^  \d+ x (\w+) on (\w+)$", text, re.MULTILINE)
    assert {where for _, where in routes} == {"cpu"}
    assert {"cross_entropy_backward", "linear_cross_entropy", "rms_norm"} < dict(routes).keys()
