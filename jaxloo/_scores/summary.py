"""A fit's report, as text and as HTML."""

import dataclasses
import html
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

_MOST_ROWS = 40  # of a table that are shown
_LEAST_P = 1e-16  # no test's assumptions hold so far into its tail


class Table(NamedTuple):
    """Numbers under `headings`, a row for each name. Its `rows` suit `pandas.DataFrame.from_dict(rows, "index")`."""

    title: str
    headings: tuple[str, ...]
    values: dict[Hashable, Sequence[float]]

    @property
    def rows(self) -> dict[Hashable, dict[str, float]]:
        return {name: dict(zip(self.headings, map(float, row), strict=True)) for name, row in self.values.items()}

    def cells(self) -> list[list[str]]:
        shown = [
            [printable(name), *map(_number, row, self.headings)] for name, row in list(self.values.items())[:_MOST_ROWS]
        ]
        more = [[f"… and {len(self.values) - _MOST_ROWS:,} more", *[""] * len(self.headings)]]
        return [[self.title, *self.headings], *shown, *more * (len(self.values) > _MOST_ROWS)]


def printable(name: Hashable) -> str:
    """Safe on one line of a terminal."""
    return str(name) if str(name).isprintable() else repr(name)


def _number(value: float, heading: str) -> str:
    if heading == "p-value" and value < _LEAST_P:
        return f"<{_LEAST_P:g}"
    return "" if np.isnan(value) else f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """What `Fit.summary` returns. It prints, and shows in a notebook, as tables.

    Attributes:
        statistics: rows, df, deviance explained, scale, AIC and LOO, as far as the model has them.
        coefficients, terms, variance_components: tables, each of whose `.rows` maps a name to its numbers.
        hints: where k may be too small, and what was left out.
    """

    family: str
    statistics: dict[str, float]
    coefficients: Table
    terms: Table
    variance_components: Table
    hints: tuple[str, ...]

    @property
    def p_values(self) -> dict[Hashable, float]:
        """Each term's, under its name. In a regression each column is a term."""
        return {name: row["p-value"] for name, row in (self.terms.rows or self.coefficients.rows).items()}

    def _tables(self) -> list[list[list[str]]]:
        overall = Table("family", tuple(self.statistics), {self.family: list(self.statistics.values())})
        tables = overall, self.coefficients, self.terms, self.variance_components
        return [table.cells() for table in tables if table.values]

    def __repr__(self) -> str:
        def text(cells: list[list[str]]) -> str:
            first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
            lines = ([name.ljust(first), *map(str.rjust, row, widths)] for name, *row in cells)
            return "\n".join("  ".join(line).rstrip() for line in lines)

        return "\n\n".join([*map(text, self._tables()), *map(printable, self.hints)])

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        tables = (
            f"<table>{row(head, 'th')}{''.join(row(r, 'td') for r in body)}</table>" for head, *body in self._tables()
        )
        # These classes keep a notebook from reading dollar signs as mathematics.
        parts = "".join([*tables, *(f"<p>{html.escape(hint)}</p>" for hint in self.hints)])
        return f'<div class="tex2jax_ignore mathjax_ignore">{parts}</div>'
