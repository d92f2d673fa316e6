"""What a run has shown so far, in Markdown."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from benchmarks import results as tables
from benchmarks.proof.items import Outcome, Result, stage_of
from benchmarks.results_file import Document

MARGIN = 0.02
"""A sweep's gain or loss counts from this, beyond its own spread."""
_NOT_RUN = "not run"
_REHEARSAL = "A rehearsal with tiny models: its times say nothing about speed."


def brief(results: Mapping[str, Result], benchmark: Document, planned: Sequence[str]) -> str:
    """The most important comes last, since a terminal may keep only the end."""
    failures = [
        _line(name, result) for name, result in results.items() if result.outcome.is_failure
    ]
    parts = [
        _REHEARSAL * benchmark["tiny"],
        tables.report(benchmark),
        _listed("Sweeps in which `default` decides wrongly:", list(misjudged(results))),
        _progress(results, planned),
        _listed("Failures:", failures),
    ]
    return "\n\n".join(filter(None, parts))


def full(results: Mapping[str, Result], benchmark: Document, planned: Sequence[str]) -> str:
    def lines(outcome: Outcome, stage: str | None = None) -> list[str]:
        return [
            _line(name, results[name])
            for name in dict.fromkeys([*planned, *results])
            if name in results and results[name].outcome is outcome
            if stage in (None, stage_of(name))
        ]

    logs = [
        f"## {name}\n\n{textwrap.indent(result.log.strip(), '    ')}"
        for name, result in results.items()
        if result.log.strip()
    ]
    parts = [
        "# GPU proof",
        brief(results, benchmark, planned),
        _listed("## Trials", lines(Outcome.PASSED, "trial")),
        _listed("## Sweeps: the speed-up by each pass", lines(Outcome.PASSED, "sweep")),
        _listed("## Skipped", lines(Outcome.SKIPPED)),
        _listed("## Not finished", lines(Outcome.STOPPED)),
        *logs,
    ]
    return "\n\n".join(filter(None, parts))


def misjudged(results: Mapping[str, Result]) -> Iterator[str]:
    for name, result in results.items():
        if "speed_up" in (sweep := result.data):
            forgone = 1 - sweep["speed_up"] if sweep["taken"] else sweep["speed_up"] - 1
            if forgone > MARGIN + sweep["spread"]:
                yield f"- {name}: {result.detail}"


def _progress(results: Mapping[str, Result], planned: Sequence[str]) -> str:
    stages: dict[str, Counter[str]] = {}
    for name in dict.fromkeys([*planned, *results]):
        outcome = results[name].outcome if name in results else _NOT_RUN
        stages.setdefault(stage_of(name), Counter())[outcome] += 1
    columns = [*Outcome, _NOT_RUN]
    return "\n".join(
        [
            f"| stage | {' | '.join(columns)} |",
            f"|---|{'--:|' * len(columns)}",
            *(
                f"| {stage} | {' | '.join(str(counts[column]) for column in columns)} |"
                for stage, counts in stages.items()
            ),
        ]
    )


def _line(name: str, result: Result) -> str:
    return f"- {name}: {result.outcome}{f', {result.detail}' * bool(result.detail)}"


def _listed(heading: str, lines: Sequence[str]) -> str:
    return "\n".join([heading, "", *lines]) if lines else ""
