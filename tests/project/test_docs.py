"""Every Python snippet runs, and every link leads somewhere."""

import re
from importlib import import_module

import pytest

from guardmw.violations import UnguardedCause
from tests.project.forking import forking_python
from tests.project.pages import snippets_of, text_of
from tests.servers import ROOT
from tests.tokenizers import real_tokenizer

PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "examples" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(scope="module")
def run():
    with forking_python("import guardmw") as run:
        yield run


@pytest.mark.parametrize("page", list(filter(snippets_of, PAGES)), ids=lambda page: page.name)
def test_the_snippets_run(run, page):
    if page.name == "settings.md":
        real_tokenizer("gpt2")  # skips if the Hub is out of reach
    run("".join(f"exec({snippet!r}, {{}})\n" for snippet in snippets_of(page)))


@every_page
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


@every_page
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"`((?:tests|benchmarks|guardmw)/[\w/.]+)`", text_of(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_logs_page_names_every_record_and_cause():
    source = "".join(map(text_of, (ROOT / "guardmw").rglob("*.py")))
    records = re.findall(r'(?:info|warning|error|write|LogNote)\(\s*"(guardmw\.\w+)"', source)
    assert "guardmw.trip" in records
    page = text_of(ROOT / "docs" / "logs.md")
    assert [name for name in (*records, *UnguardedCause) if f"`{name}`" not in page] == []


@pytest.mark.parametrize("module", ["guardmw", "guardmw.transport", "guardmw.formats", "guardmw.testing"])
def test_the_api_page_names_everything_public(module):
    section = text_of(ROOT / "docs" / "quickstart.md").split(f"## `{module}`\n")[1].split("\n#")[0]
    assert [name for name in import_module(module).__all__ if not re.search(f"`{name}[`(]", section)] == []
