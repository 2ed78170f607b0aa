"""Every Python block in the README, the manual and the docstrings runs."""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("jaxnorm/**/*.py")]


def blocks(path):
    text = path.read_text(encoding="utf-8")
    for match in re.finditer(r"^ *```python\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL):
        blank_lines = "\n" * text.count("\n", 0, match.start(1))  # for true line numbers
        yield compile(blank_lines + textwrap.dedent(match[1]), path, "exec")


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(FILES) if any(blocks(path))],
    ids=lambda p: str(p.relative_to(ROOT)),
)
@pytest.mark.pairwise(most=4)  # .ci/run takes them all
def test_blocks_run(path, tmp_path, monkeypatch):
    """A page's blocks build on each other. Each docstring stands alone."""
    monkeypatch.chdir(tmp_path)
    page = {"__name__": "__main__"}
    for block in blocks(path):
        exec(block, page if path.suffix == ".md" else {"__name__": "__main__"})
