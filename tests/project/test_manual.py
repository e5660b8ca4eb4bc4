"""The code in the README and in docs/."""

import re

import jax
import pytest
from frameworks import FRAMEWORKS, default_promotion, modules_of, native  # noqa: F401
from harness import ROOT, assert_trees_close, each, gradient_bound, result_bound

import jaxnorm

# A block of code, and what it prints if a block of text follows it directly.
BLOCK = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)


def sections_with_code():
    """Each section's blocks. The code above a page's first section runs before them."""
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        if page.stem == "multi_device":  # It needs a process of its own: test_multi_device_page.py.
            continue
        top, *sections = page.read_text(encoding="utf-8").split("\n## ")
        prelude = "".join(code for code, _ in BLOCK.findall(top))
        for section in sections:
            if blocks := BLOCK.findall(section):
                yield f"{page.stem}:{section.splitlines()[0]}", (prelude, blocks)


SECTIONS = dict(sections_with_code())


def arrays_after(code, names):
    exec(code, names)
    return jax.live_arrays()


@pytest.mark.usefixtures("native")
@each("title", SECTIONS)
def test_the_code_runs_on_kernels_and_does_what_the_page_says(kernels, title, capsys):
    """A block may assert, show its output, or compute both `stock` and `ours`."""
    (prelude, blocks), names = SECTIONS[title], {}
    exec(prelude, names)
    for code, shown in blocks:
        for framework in FRAMEWORKS:
            if re.search(rf"^(from flax )?import {framework}", code, re.MULTILINE):
                modules_of(framework)
        with default_promotion():
            if shown:  # It may only lower a program. What it prints names the back end.
                exec(code, names)
            else:
                kernels.watch(lambda code=code: arrays_after(code, names))
        printed = re.sub(r"<string>:(?=\d)", "example.py:", capsys.readouterr().out)
        assert printed.split() == shown.replace("cpu", kernels.name).split()
        if "stock" in names:
            assert_trees_close(names.pop("ours"), names.pop("stock"), 1e-5)


def test_the_reference_lists_every_public_name():
    page = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^::: .*\.(\w+)$", page, re.MULTILINE)) == sorted(jaxnorm.__all__)


@each("norm", ["layer_norm", "rms_norm", "group_norm", "batch_norm"])
def test_the_accuracy_script_agrees_with_both_libraries_on_easy_input(norm):
    accuracy = pytest.importorskip("benchmarks.accuracy")
    float32 = jax.numpy.dtype("float32")
    for library in (accuracy.with_jaxnorm, accuracy.with_flax):
        with default_promotion():
            result, gradient = accuracy.errors(accuracy.Case(norm), library)
        assert 0 < result < result_bound(float32)
        assert 0 < gradient < gradient_bound(float32)
