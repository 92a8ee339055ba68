"""Every Python block in the README and the docs runs. Blocks on one page share their names."""

import re
from pathlib import Path

import pytest

import jaxopt_rules as jr

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in BLOCK.findall(page.read_text("utf-8")):
        if "import nnx" in block:
            request.getfixturevalue("nnx")
        exec(compile(block, str(page), "exec"), names)
    assert names["jr"] is jr


def test_every_public_name_is_in_the_reference():
    listed = set(
        re.findall(
            r"^::: jaxopt_rules\.(\w+)",
            (ROOT / "docs/reference.md").read_text("utf-8"),
            re.MULTILINE,
        )
    )
    assert listed >= set(jr.__all__)
