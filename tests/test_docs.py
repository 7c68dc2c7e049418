"""The manual's links resolve, and it covers the whole command line."""

import re
from pathlib import Path

import pytest
from typer.main import get_command

from pipeline_lib.cli.main import app

ROOT = Path(__file__).parents[1]
MANUAL_PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = get_command(app).commands


def read_prose(page):
    """Return the text of a page without its fenced code blocks."""
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub derives from the headings of a page."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_relative_links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", read_prose(page)) if "://" not in link]


def is_valid_link(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in list_anchors(target))


@pytest.mark.parametrize("page", [*MANUAL_PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    assert [link for link in list_relative_links(page) if not is_valid_link(page, link)] == []


def test_readme_links_to_every_page():
    linked_pages = {ROOT / link.partition("#")[0] for link in list_relative_links(ROOT / "README.md")}
    assert set(MANUAL_PAGES[1:]) <= linked_pages


@pytest.mark.parametrize("command_name", COMMANDS)
def test_manual_mentions_command_and_its_options(command_name):
    manual = "\n".join(page.read_text(encoding="utf-8") for page in MANUAL_PAGES)
    documented_options = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", manual))
    parameters = COMMANDS[command_name].params
    options = {name for parameter in parameters for name in parameter.opts if name.startswith("-")}
    assert f"wordsight {command_name}" in manual
    assert options - documented_options == set()
