"""The commands in the docs are run by conformance/test_docs.py."""

import re

import pytest

from tests.support.server import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples/README.md"]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [x.name for x in ROOT.glob("docs/*.md") if f"(docs/{x.name}" not in readme]


def test_architecture_names_files_that_exist():
    paths = re.findall(r"`((?:\w+/)+\w+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert (
        paths
        and [x for x in paths if not ((ROOT / x).exists() or (ROOT / "cortex" / x).exists())] == []
    )
