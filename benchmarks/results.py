"""Show the benchmark's JSON as a Markdown table with a summary, and as a chart.

python -m benchmarks.results FILE.json [--chart FILE.svg]
"""

import argparse
import importlib.util
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks import results_file
from benchmarks.results_file import BY_HAND, FROZEN, OURS, STOCK, Document, Measurement
from stablehlo_passes.errors import InputError

MIN_SPEED_UP = 0.98
MIN_SHARE_OF_BY_HAND = 0.97


def speed_up(row: Mapping[str, Measurement], label: str, over: str = STOCK) -> float:
    return row[over]["ms"] / row[label]["ms"]


def table(document: Document) -> str:
    lines = [
        "| row | variant | ms | spread | speed-up | temporary GiB | lower + compile, s | agrees |",
        "|---|---|--:|--:|--:|--:|--:|---|",
    ]
    for name, variants in document["rows"].items():
        for label, variant in variants.items():
            is_jax = "temporary_bytes" in variant
            cells = [
                name if label == STOCK else "",
                label,
                f"{variant['ms']:.2f}",
                f"±{variant['spread']:.1%}",
                f"{speed_up(variants, label):.2f}",
                f"{variant['temporary_bytes'] / 2**30:.2f}" if is_jax else "",
                f"{variant['lowering_seconds']:.1f} + {variant['compile_seconds']:.0f}"
                if is_jax
                else "",
                {True: "yes", False: "NO", None: ""}[variant.get("agrees")],
            ]
            lines.append(f"| {' | '.join(cells)} |")
    versions = ", ".join(f"{name} {number}" for name, number in document["versions"].items())
    return "\n".join([*lines, "", f"{document['device']}; {versions}"])


def summary(document: Document) -> str:
    rows = document["rows"]
    if not rows:
        return "No row has been measured."
    mean = statistics.geometric_mean(speed_up(row, OURS) for row in rows.values())
    count = "1 row" if len(rows) == 1 else f"{len(rows)} rows"
    short = [f"- {name}: {text}" for name, row in rows.items() for text in shortfalls(row)]
    share = f"{MIN_SHARE_OF_BY_HAND:.0%} of the speed {BY_HAND}"
    bounds = f"under {MIN_SPEED_UP}x of {STOCK}, or under {share}"
    return "\n".join(
        [
            f"Speed-up of {OURS} over {STOCK}: {mean:.2f}x (geometric mean of {count})",
            "",
            f"Rows that are wrong, {bounds}:" if short else f"No row is {bounds}.",
            *short,
        ]
    )


def shortfalls(row: Mapping[str, Measurement]) -> Iterator[str]:
    for label in (OURS, FROZEN):
        if label in row and not row[label].get("agrees", True):
            yield f"the results of {label} differ from those of {STOCK}"
        if label in row and (ratio := speed_up(row, label)) < MIN_SPEED_UP:
            yield f"{label} runs at {ratio:.3f}x of {STOCK}"
    # Where there is a frozen variant, the hand rewrite also prepares its weights ahead of time.
    label = FROZEN if FROZEN in row else OURS
    if BY_HAND in row and (share := speed_up(row, label, over=BY_HAND)) < MIN_SHARE_OF_BY_HAND:
        yield f"{label} runs at {share:.1%} of the speed {BY_HAND}"


def report(document: Document) -> str:
    return f"{table(document)}\n\n{summary(document)}"


def save_chart(document: Document, path: Path) -> None:
    rows = document["rows"]
    if not rows:
        raise InputError(f"{path}: error: there are no rows to chart")
    if not importlib.util.find_spec("matplotlib"):
        raise InputError(f"{path}: error: a chart needs matplotlib: pip install matplotlib")
    from matplotlib import pyplot

    labels = list(dict.fromkeys(label for row in rows.values() for label in row if label != STOCK))
    size = (8, 1.5 + 0.15 * len(labels) * len(rows))
    figure, axes = pyplot.subplots(figsize=size, layout="constrained")
    height = 0.85 / len(labels)
    for index, label in enumerate(labels):
        having = [(y, row) for y, row in enumerate(rows.values()) if label in row]
        bars = axes.barh(
            [y + height * (list(row).index(label) - len(row) / 2) for y, row in having],
            [speed_up(row, label) for _, row in having],
            height,
            label=label,
            color=f"C{index}",
        )
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.set_xlabel(f"speed-up over jax.jit, {document['device']}")
    axes.legend(loc="lower right")
    with pyplot.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        try:
            figure.savefig(path, metadata={"Date": None})
        except (OSError, ValueError) as error:
            raise InputError(f"{path}: error: can't write the chart: {error}") from None


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args(arguments)
    try:
        document = results_file.read(options.file)
        print(report(document))
        if options.chart:
            save_chart(document, options.chart)
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
