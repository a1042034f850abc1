"""What the manual names exists, and every page can be found."""

import re
import subprocess
from functools import cache

import pytest

from support.manual import PAGES, ROOT, tokens

FOLDERS = "charts|cli|core|crds|deploy|docs|e2e|gateway|operator|proto|scripts|tests|tests_vllm|workers"


def inline(page, kind):
    return [child for token in tokens(page) for child in token.children or () if child.type == kind]


def links(page):
    addresses = (link.attrs["href"] for link in inline(page, "link_open"))
    images = (image.attrs["src"] for image in inline(page, "image"))
    parts = (it.partition("#") for it in (*addresses, *images) if "://" not in it)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


@cache
def anchors(page):
    found = tokens(page)
    headings = (found[n + 1].content for n, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    broken = [(to, at) for to, at in links(page) if not to.exists() or (at and at not in anchors(to))]
    spans = (span.content for span in inline(page, "code_inline"))
    paths = [it for it in spans if re.fullmatch(rf"({FOLDERS})/[\w./-]*", it)]
    # A path may also start from a package, as in the tables that map the code.
    assert broken + [it for it in paths if not (ROOT / it).exists() and not any(ROOT.glob(f"*/*/{it}"))] == []


def test_the_map_of_the_code_names_only_modules_that_exist():
    spans = [span.content for span in inline(ROOT / "docs/architecture.md", "code_inline")]
    paths = [it for it in spans if re.fullmatch(r"tercet_\w+/[\w./]*", it)]
    assert len(paths) > 20
    assert [it for it in paths if not any(ROOT.glob(f"*/{it}"))] == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}


def test_the_source_names_only_pages_that_exist():
    search = ["git", "grep", "--only-matching", "-h", "-E", r"docs/[a-z/-]+\.md"]
    named = subprocess.run(search, cwd=ROOT, capture_output=True, text=True).stdout.split()
    if not named:
        pytest.skip("this is no git checkout")
    assert {name for name in named if not (ROOT / name).exists()} == set()


def test_every_error_code_is_in_the_table():
    source = "".join(path.read_text() for path in ROOT.glob("gateway/**/*.py"))
    codes = set(re.findall(r'(?:RequestError\(\s*\d+,|too_many\()\s*"(\w+)"', source))
    table = (ROOT / "docs/reference/http-api.md").read_text().partition("## Errors")[2]
    assert len(codes) > 10
    assert {code for code in codes if f"`{code}`" not in table} == set()
