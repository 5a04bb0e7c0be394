"""How results show themselves: as text, HTML and LaTeX, in which users' names stay text."""

import html
import re
import unicodedata
from collections.abc import Iterator

import equinox as eqx
from tqdm.auto import tqdm

from jaxgkm._numerics.devices import host_index
from jaxgkm._numerics.modules import Module

# Its first row is the head.
type Table = list[list[str]]

_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
_SYMBOLS = {"−": "-", "±": r"\pm", "×": r"\times", "≤": r"\le", "≥": r"\ge", "∞": r"\infty"}


class Printable(Module):
    """Equinox shows only the shape and type of an array, which says little about a result."""

    def __repr__(self) -> str:
        return eqx.tree_pformat(self, short_arrays=False)


class Report:
    """A result that reads as some lines and tables, in a terminal and in a notebook."""

    def _blocks(self) -> Iterator[str | Table]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(b if isinstance(b, str) else _aligned(b) for b in self._blocks())

    def _repr_html_(self) -> str | None:
        blocks = (
            f'<div style="white-space: pre-wrap">{html.escape(b)}</div>'
            if isinstance(b, str)
            else _html_table(b)
            for b in self._blocks()
        )
        # A notebook would otherwise typeset whatever is between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


def progress_bar(total: int, unit: str, wanted: bool | None) -> tqdm:
    """If it is neither wanted nor unwanted, it appears after five seconds."""
    hidden = wanted is False or host_index() > 0
    return tqdm(total=total, unit=f" {unit}", disable=hidden, delay=0 if wanted else 5)


def one_line(name: object) -> str:
    """With control characters spelt out, so that a terminal does not obey them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(str(name).split()))


def _aligned(rows: Table) -> str:
    cells = [list(map(one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def _html_table(rows: Table) -> str:
    def line(row: list[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(one_line(c))}</{tag}>' for c in row)}</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    return f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"


def _latex_character(c: str) -> str:
    name = unicodedata.name(c, "")
    if c in "#$%&_{}":
        return "\\" + c
    if c in _GREEK:
        letter = name.split()[-1].lower().replace("lamda", "lambda")
        return f"$\\{letter.title() if c.isupper() else letter}$"
    if name.startswith(("SUBSCRIPT", "SUPERSCRIPT")) and c.isdigit():
        return f"${'_' if name.startswith('SUB') else '^'}{unicodedata.digit(c)}$"
    if c in _SYMBOLS:
        return f"${_SYMBOLS[c]}$"
    words = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "|": "bar"}
    words |= {"<": "less", ">": "greater", "`": "asciigrave"}
    return f"\\text{words[c]}{{}}" if c in words else c


def latex_text(name: object) -> str:
    """For pdfLaTeX, with no package."""
    text = "".join(map(_latex_character, one_line(name)))
    # A line's end would read a first [ or * as its own option, and two hyphens would be a dash.
    return re.sub(r"^(?=[\[*])|(?<=-)(?=-)", "{}", text)
