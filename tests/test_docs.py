"""The manual as text. `test_following_the_docs.py` runs it."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from covey.cli import root
from docs.references import PAGES

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
WRITTEN = [ROOT / "README.md", *(x for x in sorted(DOCS.glob("*.md")) if x.name not in PAGES)]


@pytest.mark.parametrize("name", PAGES)
def test_the_references_are_current(name):
    assert (DOCS / name).read_text() == PAGES[name](), "run: make references"


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    readme, pages = ROOT / "README.md", sorted(DOCS.glob("*.md"))
    for page in (readme, ROOT / "CHANGELOG.md", *pages):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"
    assert [page.name for page in pages if f"docs/{page.name}" not in readme.read_text()] == []


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in WRITTEN) < 18_000


def test_the_site_builds_with_a_search_of_every_page(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert built.returncode == 0, built.stderr
    index = (tmp_path / "search" / "search_index.json").read_text()
    assert [x.name for x in DOCS.glob("*.md") if f'"{x.stem}/"' not in index] == ["index.md"]


def code_of(page):
    """Each line of a shell block, and each span in prose."""
    text = page.read_text()
    for block in re.findall(r"(?ms)^```sh\n(.*?)^```", text):
        yield from block.replace("\\\n", "").splitlines()
    yield from (
        " ".join(x.split()) for x in re.findall("`([^`]+)`", re.sub("(?s)```.*?```", "", text))
    )


@pytest.mark.parametrize("page", WRITTEN, ids=lambda page: page.name)
def test_each_command_flag_and_path_that_a_page_names_exists(page):
    for code in code_of(page):
        if found := re.search(r"(?:^|\| |bin/)covey ([a-z].*)", code):
            command, words = root, shlex.split(found[1], comments=True)
            while isinstance(command, click.Group):
                command = command.get_command(None, words.pop(0))
            assert command, code
            flags = {name for each in command.params for name in each.opts}
            assert {word for word in words if re.match("--?[a-z]", word)} <= flags, code
        folders = "benchmarks|covey|deploy|simulations|tests|edge_agent|aggregator"
        paths = re.findall(rf"(?:^| )((?:{folders})/[\w./-]*)", code)
        paths += [f"benchmarks/{name}" for name in re.findall(r"-m benchmarks\.(\w+)", code)]
        assert [
            x for x in paths if not (ROOT / x).exists() and not (ROOT / f"{x}.py").exists()
        ] == []


def test_each_page_that_the_source_names_exists():
    folders = "covey", "aggregator", "edge_agent", "simulations", "benchmarks", "deploy"
    files = [x for folder in folders for x in (ROOT / folder).rglob("*") if x.is_file()]
    named = {
        name
        for x in files
        for name in re.findall(rb"docs/[a-z-]+\.md", x.read_bytes())
        if x.suffix != ".pyc"
    }
    assert named and [name for name in named if not (ROOT / name.decode()).exists()] == []
