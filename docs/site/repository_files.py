"""An MkDocs hook that adds the README as the home page, and each repository file that a page links to.

The links in the sources are relative, as GitHub needs them. Those that lead nowhere are left for MkDocs to
refuse.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parents[2]
_LINK_TARGET = re.compile(r"(?<=\]\()[^\s#):]+(?=[#)])")  # with no scheme
_SHOWN_AS_THEY_ARE = (".html", ".png", ".svg")
_SOURCE_PAGE = """---
search: {{exclude: true}}
---
# `{path}`

``````{language}
{text}
``````
"""


def on_files(files: Files, config: MkDocsConfig) -> None:
    files.append(File.generated(config, "index.md", abs_src_path=str(_ROOT / "README.md")))
    for page in files.documentation_pages():
        _rewrite_links(page, files, config)


def _rewrite_links(page: File, files: Files, config: MkDocsConfig) -> None:
    folder = "" if page.src_uri == "index.md" else "docs"

    def on_the_site(target: re.Match[str]) -> str:
        path = posixpath.normpath(posixpath.join(folder, target[0]))
        if path == "README.md":
            return "index.md"
        if path.startswith("docs/") and not path.startswith("docs/site/"):
            return path.removeprefix("docs/")
        if path.startswith(("/", "../")) or not (_ROOT / path).is_file():
            return f"../{path}"
        copy = _copy(path, config)
        if copy.src_uri not in files.src_uris:
            files.append(copy)
        return copy.src_uri

    page.content_string = _LINK_TARGET.sub(on_the_site, page.content_string)


def _copy(path: str, config: MkDocsConfig) -> File:
    """Return the site's copy of a file. Source code becomes a page, since a browser would download it."""
    file = _ROOT / path
    if file.suffix in _SHOWN_AS_THEY_ARE:
        return File.generated(config, f"repository/{path}", abs_src_path=str(file))
    page = _SOURCE_PAGE.format(path=path, language=file.suffix[1:], text=file.read_text().rstrip())
    return File.generated(config, f"repository/{path.replace('.', '_')}.md", content=page)
