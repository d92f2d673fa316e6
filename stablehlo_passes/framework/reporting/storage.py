"""A report as JSON. It is written in the latest version, and any earlier one is read.

Version 2 added `lowers_precision` to an entry, and version 3 `layer`, `program` and `suggestion`.
Version 4 adds the estimates, the summary, and the data of remarks.
"""

from typing import Any

from stablehlo_passes.errors import Cause, InputError
from stablehlo_passes.framework.reporting.entries import Advice, Entry, Findings, HotSpot, counted
from stablehlo_passes.ir import Source
from stablehlo_passes.ir.locations import Layer

FORMAT_VERSION = 4

_OF_A_REPORT = (
    "pipeline",
    "target",
    "is_target_assumed",
    "program",
    "summary",
    "estimated_speed_up",
    "seconds",
)
_OF_AN_ENTRY = ("outcome", "message", "exact", "count", "lowers_precision", "is_clean_up")
_OF_A_REMARK = ("remedy", "remedy_seconds")
_CLEAN_UPS = ("simplify", "fold-constants")
"""Before version 4, only the name of its pass told that an entry was one."""

Document = dict[str, Any]


def to_document(report: Findings) -> Document:
    return {
        "version": FORMAT_VERSION,
        **{name: getattr(report, name) for name in _OF_A_REPORT},
        "hot_spots": [{**spot._asdict(), **_write_place(spot)} for spot in report.hot_spots],
        "advice": [advice._asdict() for advice in report.advice],
        "suggestion": report.suggestion,
        "entries": [
            {
                "pass": entry.pass_name,
                **{name: getattr(entry, name) for name in (*_OF_AN_ENTRY, "cause", *_OF_A_REMARK)},
                **_write_place(entry),
            }
            for entry in report.entries
        ],
    }


def fields_of(document: Document) -> Document:
    """The arguments for `Report`."""
    if document["version"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"the report has format version {document['version']}, "
            f"and this release reads up to version {FORMAT_VERSION}"
        )
    if document["version"] < FORMAT_VERSION:
        document = _migrated(document)
    return {
        **{name: document[name] for name in _OF_A_REPORT if name in document},
        "hot_spots": [HotSpot(**spot | _read_place(spot)) for spot in document["hot_spots"]],
        "advice": [Advice(**advice) for advice in document["advice"]],
        "entries": [
            Entry(
                entry["pass"],
                cause=Cause(entry.get("cause", Cause.OBSTACLE)),
                **{name: entry[name] for name in _OF_AN_ENTRY + _OF_A_REMARK if name in entry},
                **_read_place(entry),
            )
            for entry in document["entries"]
        ],
    }


def _migrated(old: Document) -> Document:
    entries = [entry | {"is_clean_up": entry["pass"] in _CLEAN_UPS} for entry in old["entries"]]
    names = [x["pass"] for x in entries if x["outcome"] == "rewritten" and not x["is_clean_up"]]
    summary = [f"{counted(names.count(x), 'rewrite')} by {x}" for x in dict.fromkeys(names)]
    advice = [{"text": text, "speed_up": None} for text in [old.get("suggestion")] if text]
    return old | {"entries": entries, "summary": summary, "hot_spots": [], "advice": advice}


def _write_place(holder: Entry | HotSpot) -> Document:
    source, layer = holder.source, holder.layer
    inner = layer and {"source": layer.source and layer.source._asdict(), "scope": layer.scope}
    return {"source": source and source._asdict(), "layer": inner}


def _read_place(fields: Document) -> Document:
    source, layer = fields["source"], fields.get("layer")
    inner = layer and Layer(layer["source"] and Source(**layer["source"]), layer["scope"])
    return {"source": source and Source(**source), "layer": inner}
