"""The manual's examples run, and its reference has every public name."""

import re
from pathlib import Path

import pytest

import gramkernels
import gramtorch

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in sorted(ROOT.glob("docs/**/*.md")) if "```python" in page.read_text("utf-8")
]


@pytest.mark.long
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8")):
        exec(compile(example, page, "exec"), names)
    assert names.keys() & {"gk", "gramtorch"}


@pytest.mark.parametrize("package", [gramkernels, gramtorch], ids=lambda own: own.__name__)
def test_the_reference_has_every_public_name(package):
    page = (ROOT / "docs" / "reference" / f"{package.__name__}.md").read_text("utf-8")
    listed = re.findall(rf"(?m)^::: {package.__name__}\.(\w+)$", page)
    assert set(package.__all__) - set(listed) <= {"Lambdas", "Subsets"}  # These two are types.
