"""What the README and docs/ point at exists: files, headings, source paths, benchmarks and make's targets."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDERS = ["benchmarks", "deploy", "examples", "protocol", "router", "tests", "worker"]
SOURCES = [f"/{path.relative_to(ROOT)}" for folder in FOLDERS for path in (ROOT / folder).rglob("*")]
SOURCES += [f"/{folder}" for folder in FOLDERS]
# A user agent, and a folder of the reader's.
NOT_SOURCES = {"Mozilla/", "tasks/"}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


def is_source(path):
    """A page may leave out the start of a path."""
    return any(source.endswith(f"/{path.rstrip('/')}") for source in SOURCES)


def missing_sources(page):
    text = page.read_text()
    paths = re.findall(r"`(\w[\w/-]*(?:\.py|\.js|/))`", text)
    paths += re.findall(r"(?<![\w/])((?:benchmarks|deploy|examples|tests)/[\w/.-]*\w)", text)
    modules = re.findall(r"\b(?:benchmarks|tests)(?:\.\w+)+", text)
    paths += [f"{module.replace('.', '/')}.py" for module in modules if not module.endswith("COMMAND")]
    return [path for path in paths if path not in NOT_SOURCES and not is_source(path)]


def missing_targets(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    named = re.findall(r"(?:`|^)make ([a-z-]+)", page.read_text(), re.MULTILINE)
    return [target for target in named if target not in targets]


def dead_ends(page):
    return broken_links(page) + missing_sources(page) + missing_targets(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_points_only_at_what_exists(page):
    assert dead_ends(page) == []


def test_each_kind_of_dead_end_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `[top]` part\n[a](#the-top-part) [b](#end) [c](gone.md) `fleet/fleet.py` `fleet/gone.py`\n"
        "```sh\npython -m benchmarks.gone\nmake test\nmake gone\n```\n"
    )
    assert dead_ends(page) == ["#end", "gone.md", "fleet/gone.py", "benchmarks/gone.py", "gone"]
