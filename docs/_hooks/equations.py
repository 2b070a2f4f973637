"""MkDocs hook that converts LaTeX to MathML, so that the manual needs no external script."""

import html
import re
from typing import Any

from latex2mathml.converter import convert

# The HTML that pymdownx.arithmatex emits: a `span` for inline math and a `div` for a block.
EQUATION_PATTERN = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_page_content(content: str, **_: Any) -> str:
    """Returns the HTML `content` of a page with each equation converted to MathML."""
    return EQUATION_PATTERN.sub(_convert_equation, content)


def _convert_equation(match: re.Match[str]) -> str:
    tag, latex = match.groups()
    mathml = convert(html.unescape(latex), display="block" if tag == "div" else "inline")
    if "\\" in mathml:  # The converter passes an unknown command through as text.
        raise ValueError(f"latex2mathml does not support a command in {latex!r}")
    return f"<{tag}>{mathml}</{tag}>"
