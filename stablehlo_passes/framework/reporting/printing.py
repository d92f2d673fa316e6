"""Lays a report out for a terminal, and for a notebook."""

import html
import itertools
import textwrap
from collections.abc import Iterable, Iterator

from stablehlo_passes.framework.reporting.entries import Findings
from stablehlo_passes.framework.reporting.rows import Row, omissions, rows
from stablehlo_passes.framework.reporting.verdict import verdict, with_gain

COLUMNS = 100
_INDENT = " " * 7
_HEADINGS = ("pass", "outcome", "count", "where", "what or why")


def as_text(report: Findings, verbose: bool) -> str:
    lines = wrapped(verdict(report))
    for heading, items in _lists(report):
        lines += [f"{heading}:", *(line for x in items for line in wrapped(x, "  ", _INDENT))]
    lines += ["", *wrapped(_title(report))]
    for (name, outcome), section in itertools.groupby(rows(report, verbose), lambda row: row[:2]):
        lines += wrapped(f"{name}: {outcome}")
        for row in section:
            lines += _lines_of(row)
    if not verbose and (note := omissions(report)):
        lines += wrapped(note)
    return "\n".join(lines)


def as_html(report: Findings) -> str:
    parts = [f"<p><b>{html.escape(verdict(report))}</b></p>"]
    for heading, items in _lists(report):
        parts += [f"<p>{heading}:</p><ul>", *(f"<li>{html.escape(x)}</li>" for x in items), "</ul>"]
    parts.append(_table(report, verbose=False))
    if note := omissions(report):
        parts.append(f"<details><summary>{note}</summary>{_table(report, verbose=True)}</details>")
    return "\n".join(parts)


def wrapped(text: str, first_indent: str = "", indent: str = "") -> list[str]:
    """Hyphens are no place to break: they are in the names of passes and options."""
    return textwrap.wrap(
        text, COLUMNS, initial_indent=first_indent, subsequent_indent=indent, break_on_hyphens=False
    )


def _lists(report: Findings) -> Iterator[tuple[str, list[str]]]:
    if other_advice := report.advice[1:]:
        yield "What would also help", [*map(with_gain, other_advice)]
    if spots := [f"{x.share:3.0%}  {x.place}  {x.what}" for x in report.hot_spots]:
        yield "Where most of the time will still go", spots


def _title(report: Findings) -> str:
    assumed = " (assumed)" * report.is_target_assumed
    subject = f"{report.program}: " if report.program else ""
    return f"{subject}pipeline '{report.pipeline}' for {report.target}{assumed}"


def _lines_of(row: Row) -> Iterator[str]:
    """The message goes below its place if the two don't fit on one line."""
    count = f"{row.times}  ".rjust(len(_INDENT))
    whole = wrapped("  ".join(filter(None, (row.place, row.message))), count, _INDENT)
    if len(whole) == 1 or not row.place:
        yield from whole
    else:
        yield from wrapped(row.place, count, _INDENT)
        yield from wrapped(row.message, _INDENT, _INDENT)


def _table(report: Findings, verbose: bool) -> str:
    def line(tag: str, cells: Iterable[object]) -> str:
        opening = f'<{tag} style="text-align: left">'
        return f"<tr>{''.join(f'{opening}{html.escape(str(x))}</{tag}>' for x in cells)}</tr>"

    caption = f"<caption>{html.escape(_title(report))}</caption>"
    body = [line("td", row) for row in rows(report, verbose)]
    return "\n".join(["<table>", caption, line("th", _HEADINGS), *body, "</table>"])
