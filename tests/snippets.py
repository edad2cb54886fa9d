"""Runs the Python of a page in docs/."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def run_snippets(page, **names):
    """Runs the page's blocks in order, given the `names` that it assumes. Returns all names."""
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.M | re.S)
    assert blocks
    for block in blocks:
        exec(compile(block, page, "exec"), names)
    return names
