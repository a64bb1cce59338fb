"""The documentation's code blocks run, its links resolve, and its API page is up to date."""

import re

import pytest
from support.paths import REPOSITORY_ROOT

import jaxlayers as jl
from docs import build_api

PAGES = {
    path: path.read_text("utf-8")
    for path in [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text], ids=lambda p: p.name)
def test_code_blocks_run_in_order(page, tmp_path, monkeypatch, request):
    request.addfinalizer(lambda: jl.accelerate(False))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXLAYERS_CACHE_DIR", str(tmp_path))
    blocks, namespace = re.findall(r"^```python\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL), {}
    assert len(blocks) == PAGES[page].count("```python")
    for block in blocks:
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_api_page_matches_docstrings():
    assert build_api.PAGE_PATH.read_text("utf-8") == build_api.render_page(), "run: python docs/build_api.py"
