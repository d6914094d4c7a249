"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

from support.backend import replace_inductor

pytest_plugins = ["support.compile_fixtures"]

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs_by_itself_and_gives_finite_tensors(code, monkeypatch, fresh_dynamo):
    replace_inductor(monkeypatch, "aot_eager")
    names = {}
    exec(code, names)
    tensors = [each for each in names.values() if isinstance(each, torch.Tensor)]
    assert tensors
    assert all(each.isfinite().all() for each in tensors)


def test_the_readme_example_runs(capsys):
    exec(EXAMPLES[0].values[0], {})
    assert "kernel: " in capsys.readouterr().out


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_each_link_has_its_file_and_heading(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
