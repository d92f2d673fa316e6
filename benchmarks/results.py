"""Show the benchmark's JSON as a Markdown table, and as a chart.

python -m benchmarks.results FILE.json [--chart FILE.svg]
"""

import argparse
import json
from pathlib import Path

from benchmarks.results_file import STOCK, Document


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
                f"{variants[STOCK]['ms'] / variant['ms']:.2f}",
                f"{variant['temporary_bytes'] / 2**30:.2f}" if is_jax else "",
                f"{variant['lowering_seconds']:.1f} + {variant['compile_seconds']:.0f}"
                if is_jax
                else "",
                {True: "yes", False: "NO", None: ""}[variant.get("agrees")],
            ]
            lines.append(f"| {' | '.join(cells)} |")
    versions = ", ".join(f"{name} {number}" for name, number in document["versions"].items())
    return "\n".join([*lines, "", f"{document['device']}; {versions}"])


def save_chart(document: Document, path: Path) -> None:
    from matplotlib import pyplot

    rows = document["rows"]
    labels = list(dict.fromkeys(label for row in rows.values() for label in row))[1:]
    size = (8, 1.5 + 0.15 * len(labels) * len(rows))
    figure, axes = pyplot.subplots(figsize=size, layout="constrained")
    height = 0.85 / len(labels)
    for index, label in enumerate(labels):
        having = [(y, row) for y, row in enumerate(rows.values()) if label in row]
        bars = axes.barh(
            [y + height * (list(row).index(label) - len(row) / 2) for y, row in having],
            [row[STOCK]["ms"] / row[label]["ms"] for _, row in having],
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
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    document = json.loads(options.file.read_text())
    print(table(document))
    if options.chart:
        save_chart(document, options.chart)


if __name__ == "__main__":
    main()
