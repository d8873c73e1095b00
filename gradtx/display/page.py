"""A few sentences and tables, as plain text or as HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

ROWS = 10
# Greys with transparency and inherited text colour read well on light and dark themes alike.
_CELL = "padding:2px 12px 2px 0;text-align:left;vertical-align:top;overflow-wrap:break-word"
_RULE = "border-bottom:1px solid rgba(128,128,128,.4)"
_TONES = {"plain": "#8a8f98", "good": "#2e9e5b", "warn": "#d99a1c", "bad": "#e0524d"}


@dataclass(frozen=True)
class Table:
    head: Sequence[str]
    rows: Sequence[Sequence[object]]
    most: int = ROWS

    def cells(self) -> list[list[str]]:
        return [[_short(str(cell)) for cell in row] for row in (self.head, *self.rows[: self.most])]

    @property
    def rest(self) -> str:
        return f"and {len(self.rows) - self.most:,} more" if len(self.rows) > self.most else ""

    def text(self) -> str:
        cells = self.cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)) for row in cells] + [self.rest]
        return "\n".join(f"  {line}".rstrip() for line in lines if line)

    def html(self) -> str:
        head, *rows = self.cells()
        body = [
            _row(head, "th", _RULE),
            *(_row(row, "td", "font-family:monospace") for row in rows),
        ]
        if self.rest:
            body.append(_row([self.rest], "td", "opacity:.7"))
        style = "border-collapse:collapse;margin:8px 0 0;color:inherit;table-layout:auto"
        return f'<table style="{style}">{"".join(body)}</table>'


def _short(text: str) -> str:
    return text if len(text) <= 200 else f"{text[:99]}...{text[-98:]}"


def _row(cells: Sequence[str], tag: str, style: str) -> str:
    inner = "".join(f'<{tag} style="{_CELL};{style}">{escape(cell)}</{tag}>' for cell in cells)
    return f'<tr style="background:none">{inner}</tr>'


@dataclass(frozen=True)
class Page:
    title: str
    sentences: Sequence[str]
    tables: Sequence[Table]
    tone: str = "plain"

    def text(self) -> str:
        tables = [f"\n{table.text()}" for table in self.tables if table.rows]
        return "\n".join([self.title, *self.sentences, *tables])

    def html(self) -> str:
        parts = [f"<strong>{escape(self.title)}</strong>"]
        parts += [f"<div>{escape(sentence)}</div>" for sentence in self.sentences]
        parts += [table.html() for table in self.tables if table.rows]
        style = f"border-left:4px solid {_TONES[self.tone]};padding:4px 12px;line-height:1.5"
        # The classes keep Jupyter from reading a $ in a leaf's name as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(parts)}</div>'
