import re

import pytest

from harness import ROOT

PAGES = sorted((ROOT / "docs/recipes").glob("*.md"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_test_follows_the_page(page):
    test = ROOT / f"tests/recipes/test_{re.sub(r'[-.]', '_', page.stem)}.py"
    assert f'follow("{page.stem}")' in test.read_text()
