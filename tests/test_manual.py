"""The manual points only at things that exist."""

import re
from pathlib import Path

import pytest

from fedpriv.runs.tasks.defaults import complete
from fedpriv.sweeps.plan import read_plan

PROJECT = Path(__file__).parents[1]
PAGES = [
    *PROJECT.glob("*.md"),
    *PROJECT.glob("docs/**/*.md"),
    *(PROJECT / folder / "README.md" for folder in ("server", "clients")),
]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_links_lead_to_files_headings_and_functions(page):
    for text, path, anchor in re.findall(
        r"\[([^\]]*)\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
    ):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
        if target.suffix == ".py" and ".py" not in text:
            for name in text.strip("`").split("."):
                assert re.search(rf"(def|class) {name}\b", target.read_text("utf-8")), name


def test_source_files_name_only_pages_that_exist():
    named = {
        page
        for folder in ("fedpriv", "experiments", "server", "clients")
        for pattern in ("*.py", "*.toml")
        for source in (PROJECT / folder).rglob(pattern)
        for page in re.findall(r"docs/[\w/-]+\.md", source.read_text("utf-8"))
    }
    assert {page for page in named if not (PROJECT / page).exists()} == set()


def test_every_study_is_a_valid_comparison():
    studies = PROJECT / "experiments/studies"
    assert (
        len(
            {
                tuple(sorted(p.name for p in (studies / size).iterdir()))
                for size in ("laptop", "paper")
            }
        )
        == 1
    )
    for path in set(studies.rglob("*.toml")) - {studies / "epsilon-tables.toml"}:
        cells = list(read_plan(path, {})[0].cells())
        assert len({repr(complete(cell.given)) for cell in cells}) > 1
