import json

import pytest

from stablehlo_passes import Error, Report
from stablehlo_passes.framework.report import Entry
from stablehlo_passes.ir import Source

HERE = Source("model.py", 7, 3)
REPORT = Report(
    "default",
    "cpu",
    [
        Entry("tidy", "rewritten", "removed dead code", count=12),
        *[Entry("fuse", "rewritten", "fused", HERE, exact=False)] * 2,
        Entry("fuse", "declined", "too wide", HERE),
    ],
    {"tidy": 0.5},
)


def test_the_table_merges_equal_entries():
    assert str(REPORT).splitlines() == [
        "pipeline 'default' for cpu",
        "pass  outcome                      count  source      what or why",
        "tidy  rewritten, exact             12     -           removed dead code",
        "fuse  rewritten, changes rounding  2      model.py:7  fused",
        "fuse  declined                     1      model.py:7  too wide",
    ]


def test_selection():
    assert [len(REPORT.rewrites(name)) for name in (None, "fuse", "other")] == [3, 2, 0]
    assert REPORT.declines() == REPORT.entries[-1:]


def test_json_round_trip():
    assert Report.from_json(REPORT.to_json()) == REPORT


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not a report"), ("[]", "not a report"), (json.dumps({"version": 99}), "version 99")],
)
def test_bad_json(text, message):
    with pytest.raises(Error, match=message):
        Report.from_json(text)
