"""The code in docs/layers.md."""

import re

import pytest
from frameworks import default_promotion, native  # noqa: F401
from harness import ROOT, assert_trees_close, each

PAGE = (ROOT / "docs" / "layers.md").read_text(encoding="utf-8")
SECTIONS = {
    section.partition("\n")[0]: blocks
    for section in PAGE.split("\n## ")
    if (blocks := re.findall(r"```python\n(.*?)```", section, re.DOTALL))
}
(PRELUDE,) = SECTIONS.pop(next(iter(SECTIONS)))


@pytest.mark.usefixtures("native")
@each("title", SECTIONS)
def test_stock_code_and_ours_agree(kernels, title):
    names = {}
    exec(PRELUDE, names)
    for block in SECTIONS[title]:
        for framework in re.findall(r"^(?:from|import) (flax|haiku|equinox)", block, re.MULTILINE):
            pytest.importorskip(framework)
        with default_promotion():
            kernels.watch(lambda block=block: exec(block, names) or names["ours"])
        assert_trees_close(names.pop("ours"), names.pop("stock"), 1e-5)
