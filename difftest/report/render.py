"""Templates to HTML: one file, in which only our own script and style can run, and text stays text."""

import base64
import hashlib
import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from ..results.summary import replay_command
from ..text import clip, plural, printable
from . import text

_HERE = Path(__file__).parent
JINJA: dict[str, Any] = {"undefined": jinja2.StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}


def render(
    template: str,
    *,
    scripts: Sequence[str] = (),
    styles: Sequence[str] = (),
    folder: Path = _HERE,
    **context: Any,
) -> str:
    """Return the page of a template that extends base.html. It, `scripts` and `styles` are in `folder`."""
    style, script = (
        "\n".join(path.read_text("utf-8") for path in (_HERE / shared, *(folder / name for name in own)))
        for shared, own in (("page.css", styles), ("cards.js", scripts))
    )
    policy = (
        f"default-src 'none'; script-src '{_hash(script)}'; style-src '{_hash(style)}'; "
        "base-uri 'none'; form-action 'none'"
    )
    return (
        _environment(folder)
        .get_template(template)
        .render(policy=Markup(policy), style=Markup(style), script=Markup(script), **context)
    )


@cache
def _environment(folder: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([folder, _HERE]), autoescape=True, finalize=_inert, **JINJA
    )
    environment.globals.update(
        text=text, clip=clip, printable=printable, plural=plural, replay=replay_command
    )
    environment.filters.update(count="{:,}".format, log10=math.log10)
    return environment


def _inert(value: object) -> object:
    return printable(value, lines=True) if type(value) is str else value


def _hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
