"""Adds to the MkDocs site the pages and examples that live outside docs/.

Links are written to work in a clone. In the site docs/ is the root, and each example is a page, so this
rewrites the links to match.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def site_path(path):
    """Where a file of the repository is in the site."""
    if path.startswith("docs/") or path.endswith(".md"):
        return path.removeprefix("docs/")
    return f"{path}.md"


def as_markdown(source, path):
    if source.is_dir():
        links = (f"- [{file.name}]({source.name}/{file.name})\n" for file in sorted(source.glob("[!._]*")))
        return f"# {path}\n\n{''.join(links)}"
    text = source.read_text(encoding="utf-8")
    return text if source.suffix == ".md" else f"# {path}\n\n````{source.suffix[1:]}\n{text}````\n"


def on_files(files, config):
    examples = [path for path in ROOT.glob("examples/**/[!.]*") if "__pycache__" not in path.parts]
    for source in [*ROOT.glob("*.md"), *examples]:
        path = source.relative_to(ROOT).as_posix()
        files.append(File.generated(config, site_path(path), content=as_markdown(source, path)))


def on_page_markdown(markdown, page, **_):
    folder = posixpath.dirname(page.file.src_uri)
    folder_in_clone = folder if page.file.generated_by else posixpath.join("docs", folder)

    def rewrite(link):
        target = posixpath.normpath(posixpath.join(folder_in_clone, link[0]))
        return posixpath.relpath(site_path(target), folder or ".")

    # Every second piece is fenced code, in which `calls[0](x)` is no link.
    pieces = re.split(r"(?ms)(^```.*?^```+$)", markdown)
    pieces[::2] = [RELATIVE_LINK.sub(rewrite, prose) for prose in pieces[::2]]
    return "".join(pieces)
