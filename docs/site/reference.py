"""An MkDocs hook that writes cli.md from the commands' parsers, and api.md from the public names."""

import argparse
import re
from collections.abc import Iterator
from html import escape
from importlib import import_module
from typing import Any

from mkdocs.structure.pages import Page

import difftest
from difftest.cli import _COMMANDS
from difftest.inputs.conventions import NO_KEY
from difftest.spec.patterns import TILE

# The fields' defaults are declarations, which mean nothing to a user. suites.md lists their values.
_MEMBERS = {"Case": "{members: [parse, id], merge_init_into_class: false}"}
_FMHA = ("FmhaKernel", "attention")  # Named here, since importing them takes CuTe DSL.


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    if page.file.src_uri == "glossary.md":
        page.meta["search"] = {"boost": 3}  # Or "block table" finds every page with a "block" first.
    generate = {"cli.md": _commands, "api.md": _public_names}.get(page.file.src_uri)
    # The rest of the file is for those who read it in the repository.
    return "\n\n".join([markdown.splitlines()[0], *generate()]) if generate else markdown


def on_page_content(html: str, page: Page, **_: Any) -> str:
    """Link the pages that docstrings and help texts name."""
    if page.file.src_uri not in ("cli.md", "api.md"):
        return html
    return re.sub(r"docs/([\w-]+)\.md", r'<a href="\1.html">\g<0></a>', html)


def _commands() -> Iterator[str]:
    for name in _COMMANDS:
        command = import_module(f"difftest.cli.{name}")
        command.configure(parser := argparse.ArgumentParser(f"difftest {name}", add_help=False))
        yield f"## {parser.prog}"
        yield _text(command.__doc__)
        formatter = argparse.HelpFormatter(parser.prog, width=80)
        formatter.add_usage(None, parser._actions, [], prefix="")
        yield f"```text\n{formatter.format_help()}```"
        rows = [
            f"| <code>{escape(formatter._format_action_invocation(action)).replace('|', '&#124;')}</code> "
            f"| {_text(action.help and formatter._expand_help(action))} |"
            for action in parser._actions
            if action.help != argparse.SUPPRESS
        ]
        yield "\n".join(["| Argument | Meaning |", "|---|---|", *rows])
        yield _text(parser.epilog)


def _text(help_text: str | None) -> str:
    """Return plain text as Markdown. What it has in backticks stays code."""
    parts = " ".join((help_text or "").split()).split("`")
    parts[::2] = (escape(part).replace("|", "&#124;").replace("*", "&#42;") for part in parts[::2])
    return "`".join(parts)


def _public_names() -> Iterator[str]:
    yield f"These are in the package `difftest`. As defaults, `NO_KEY` is {NO_KEY} and `TILE` is {TILE}."
    for name in sorted(difftest.__all__, key=str.lower):
        yield f"::: difftest.{name}\n    options: {_MEMBERS.get(name, '{}')}"
    yield "## difftest.impls.fmha"
    for name in _FMHA:
        yield f"::: impls.fmha.{name}\n    options: {{heading_level: 3}}"
