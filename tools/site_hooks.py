"""MkDocs hooks that let the same Markdown work in the repository and on the site.

MkDocs publishes only docs/, but the manual also links to examples, headers and the top-level
pages. Each such file or folder becomes a page under repository/, and links are redirected to it.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page
from pygments.lexers import find_lexer_class_for_filename

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
# Matches code as well as links, so that something like `table[i](x)` is passed over.
CODE_OR_LINK = re.compile(r"```.*?```|`[^`\n]*`|\]\((?P<path>[\w./-]+)(?=[#)])", re.DOTALL)


def site_path(path: Path) -> Path:
    """Where a file of the repository is on the site, relative to the site's root."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS)
    # MkDocs ignores names that start with a dot.
    name = "/".join(part.lstrip(".") for part in path.relative_to(ROOT).parts)
    return Path("repository", name.removesuffix(".md") + ".md")


def listing(path: Path) -> str:
    """A page that shows a source file, or all the files in a folder."""
    parts = ["---\nsearch: {exclude: true}\n---", f"# {path.relative_to(ROOT)}"]
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        if file != path:
            parts.append(f"## `{file.name}`")
        if file.is_file():
            lexer = find_lexer_class_for_filename(file.name)
            parts.append(f"````{lexer.aliases[0] if lexer else 'text'}\n{file.read_text()}````")
    return "\n\n".join(parts)


def redirect_links(source: Path, targets: list[Path]) -> str:
    """The page's text with links that work on the site. Appends what they point to to `targets`."""

    def redirect(match: re.Match[str]) -> str:
        if not match["path"]:
            return match[0]
        target = (source.parent / match["path"]).resolve()
        if not target.exists():
            return match[0]  # MkDocs reports it.
        targets.append(target)
        return "](" + os.path.relpath(site_path(target), site_path(source).parent)

    return CODE_OR_LINK.sub(redirect, source.read_text())


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pending, seen = sorted(DOCS.glob("*.md")), set()
    while pending:
        path = pending.pop()
        if path in seen:
            continue
        seen.add(path)
        uri = site_path(path).as_posix()
        if not path.is_relative_to(DOCS):
            text = redirect_links(path, pending) if path.suffix == ".md" else listing(path)
            inclusion = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, uri, content=text, inclusion=inclusion))
        elif path.suffix == ".md" and (file := files.get_file_from_path(uri)):
            file.content_string = redirect_links(path, pending)
    return files


def stack_cells(match: re.Match[str]) -> str:
    cells = dict.fromkeys(cell.strip() for cell in match.groups())  # Three "---" become one.
    return f"| {'<br>'.join(filter(None, cells))} |"


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Adapts the two generated pages to the site."""
    if page.file.name == "api":  # A heading for each name makes it a search result of its own.
        markdown = re.sub(r"(?m)^- (?=\*\*(`\w+`)\*\*)(.*)", r"\n### \1\n\n\2\n", markdown)
        return re.sub(r"(?m)^  - ", "- ", markdown)
    if page.file.name == "settings":  # A setting's three long names do not fit side by side.
        return re.sub(r"(?m)^\|([^|]*)\|([^|]*)\|([^|]*)\|", stack_cells, markdown)
    return markdown
