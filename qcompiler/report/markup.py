"""HTML and SVG in which a model's own text stays text."""

import re
from collections.abc import Iterable
from functools import cache
from html import escape
from importlib.resources import files

from qcompiler.report.text import printable


class Html(str):
    """Markup. Any other string is escaped when it goes into a tag."""


def joined(*children: object) -> Html:
    """Join markup, text and iterables of either. None is left out."""
    return Html("".join(map(_markup, children)))


def _markup(child: object) -> str:
    if isinstance(child, Html):
        return child
    if isinstance(child, Iterable) and not isinstance(child, str):
        return joined(*child)
    return "" if child is None else escape(printable(str(child)))


def tag(selector: str, /, *children: object, **attributes: object) -> Html:
    """Make an element, such as `tag("td.number", 7, data_node=3)`."""
    name, *classes = selector.split(".")
    attributes["class"] = " ".join(classes) or None
    listed = "".join(
        f' {key.replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{listed}>{joined(*children)}</{name}>")


def prose(text: str) -> Html:
    """Set what stands between backticks as code, if it is a command or an option."""
    parts = re.split(r"`(qcompiler [\w ,-]+|\w+=[^`]+)`", text)
    return joined(tag("code", part) if at % 2 else part for at, part in enumerate(parts))


def layer(short: str, name: str) -> Html:
    """A layer's short name. Where it does not fit, its start is cut, as its end tells most."""
    return tag("span.layer", tag("bdi", short), title=name)


@cache
def asset(name: str) -> Html:
    return Html((files("qcompiler.report") / name).read_text("utf-8"))


def card(*children: object) -> Html:
    """Wrap markup for a notebook's cell, with its styles, and keep dollar signs from MathJax."""
    style = tag("style", asset("card.css"))
    return tag("div.qc.qc-card.tex2jax_ignore.mathjax_ignore", style, *children)


def frame(document: str, height: int) -> Html:
    """Wrap a page with scripts for a notebook's cell. It sets its own height once it has drawn."""
    return tag(
        "div", tag("iframe", srcdoc=document, style=f"width:100%;height:{height}px;border:0")
    )
