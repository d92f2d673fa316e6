"""A report as JSON.

Version 2 adds `lowers_precision` to an entry. Version 3 adds `layer` to an entry, and `program` and
`suggestion` to the report. A report is written in the first version that holds all of it.
"""

from typing import TYPE_CHECKING, Any

from stablehlo_passes.errors import InputError
from stablehlo_passes.framework.reporting.entries import Entry
from stablehlo_passes.ir import Source
from stablehlo_passes.ir.locations import Layer

if TYPE_CHECKING:
    from stablehlo_passes.framework.report import Report

FORMAT_VERSION = 3


def to_document(report: "Report") -> dict[str, Any]:
    return {
        "version": _version_for(report),
        "pipeline": report.pipeline,
        "target": report.target,
        **_those_set(program=report.program, suggestion=report.suggestion),
        "entries": [_write_entry(entry) for entry in report.entries],
        "seconds": report.seconds,
    }


def fields_of(document: dict[str, Any]) -> dict[str, Any]:
    """The arguments for `Report`."""
    if document["version"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"the report has format version {document['version']}, "
            f"and this release reads up to version {FORMAT_VERSION}"
        )
    return {
        **{name: document[name] for name in ("pipeline", "target", "seconds")},
        **{name: document.get(name) for name in ("program", "suggestion")},
        "entries": [_read_entry(entry) for entry in document["entries"]],
    }


def _version_for(report: "Report") -> int:
    if report.program or report.suggestion or any(entry.layer for entry in report.entries):
        return 3
    return 2 if any(entry.lowers_precision for entry in report.entries) else 1


def _those_set(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _write_entry(entry: Entry) -> dict[str, Any]:
    layer = entry.layer and {
        "source": _write_source(entry.layer.source),
        "scope": entry.layer.scope,
    }
    return {
        "pass": entry.pass_name,
        "outcome": entry.outcome,
        "message": entry.message,
        "source": _write_source(entry.source),
        "exact": entry.exact,
        "count": entry.count,
        **_those_set(lowers_precision=entry.lowers_precision, layer=layer),
    }


def _read_entry(entry: dict[str, Any]) -> Entry:
    layer = entry.get("layer")
    return Entry(
        entry["pass"],
        entry["outcome"],
        entry["message"],
        _read_source(entry["source"]),
        entry["exact"],
        entry["count"],
        lowers_precision=entry.get("lowers_precision", False),
        layer=layer and Layer(_read_source(layer["source"]), layer["scope"]),
    )


def _write_source(source: Source | None) -> dict[str, Any] | None:
    return source._asdict() if source else None


def _read_source(fields: dict[str, Any] | None) -> Source | None:
    return Source(**fields) if fields else None
