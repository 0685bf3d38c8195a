"""Links in the documentation, and the pages that the source names, lead somewhere."""

import re
from pathlib import Path

TOP = Path(__file__).parents[1]
PAGES = [*TOP.glob("*.md"), *TOP.glob("docs/**/*.md")]
SOURCES = ["accel", "benchmarks", "ckptfs", "cli", "deploy", "examples", "lifecycle", "scripts", "tests"]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def resolves(target, anchor):
    if not anchor:
        return target.exists()
    headings = re.findall(r"(?m)^#+ (.*)", prose(target)) if target.is_file() else []
    return anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_relative_link_and_anchor_resolves():
    links = [
        (page, path, anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", prose(page))
    ]
    assert links
    broken = [
        f"{page.relative_to(TOP)}: {path}#{anchor}"
        for page, path, anchor in links
        if not resolves(page.parent / path if path else page, anchor)
    ]
    assert not broken


def test_every_source_file_that_a_page_names_exists():
    files = {file.as_posix() for folder in SOURCES for file in (TOP / folder).rglob("*")}
    named = [
        (page, path) for page in PAGES for path in re.findall(r"`([\w/-]+\.(?:py|c|h|cu|sql))`", prose(page))
    ]
    assert named
    assert not [
        f"{page.name}: {path}" for page, path in named if not any(f.endswith(f"/{path}") for f in files)
    ]


def test_every_page_that_the_source_names_exists():
    files = [file for folder in SOURCES for file in (TOP / folder).rglob("*") if file.is_file()]
    named = [
        (file, path, anchor)
        for file in files
        if file.suffix not in {".pyc", ".so"}
        for path, anchor in re.findall(r"\b(docs/[\w/-]+\.\w+)#?([\w-]*)", file.read_text(errors="replace"))
    ]
    assert named
    broken = [
        f"{file.relative_to(TOP)}: {path}" for file, path, anchor in named if not resolves(TOP / path, anchor)
    ]
    assert not broken
