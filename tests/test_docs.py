import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    page.name: "\n".join(blocks)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S))
}


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, marks=[pytest.mark.optimized] * (p == "tutorial.md")) for p in EXAMPLES],
)
def test_examples_run(page):
    names = {}
    exec(EXAMPLES[page], names)
    for number in plt.get_fignums():
        plt.figure(number).draw_without_rendering()
    plt.close("all")
    assert "gkm" in names
