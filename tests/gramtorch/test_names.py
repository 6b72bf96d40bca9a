import re
from pathlib import Path

import gramtorch


def test_the_manual_lists_the_names_that_load_on_first_use():
    page = (Path(__file__).parents[2] / "docs" / "first-steps.md").read_text()
    table = page.partition("| Names in `gramtorch`")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", table)) == set(gramtorch.__all__)
    assert all(gramtorch.__getattr__(name) for name in gramtorch.__all__)
