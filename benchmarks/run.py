"""Time whole models under `jax.jit`, under our passes, and rewritten by hand.

python -m benchmarks.run [ROW ...] [--output FILE.json]
"""

import argparse
import fnmatch
import json
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import jax
from rich.progress import track

from benchmarks import results
from benchmarks.aliases import Call
from benchmarks.results_file import BY_HAND, FORMAT_VERSION, Environment
from benchmarks.rows import Row
from benchmarks.workloads import WORKLOADS
from stablehlo_passes.passes import registry
from stablehlo_passes.target import Target


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("rows", nargs="*", default=["*"], help=f"names or patterns: {', '.join(WORKLOADS)}")
    add("--output", type=Path, help="a JSON file, which is written again after each row")
    add("--tiny", action="store_true", help="small models, which also run on a CPU")
    add("--rounds", type=int, default=7)
    add("--jobs", type=int, default=os.cpu_count(), help="programs to compile at a time")
    add("--pipeline", action="append", default=[], help="time this pipeline too")
    add("--ablate", action="store_true", help="time `default` without each of its passes too")
    add("--torch", action="store_true", help="time the same model under torch.compile too")
    options = parser.parse_args(arguments)
    for pattern in options.rows:
        if not fnmatch.filter(WORKLOADS, pattern):
            parser.error(f"no row matches '{pattern}'; the rows are {', '.join(WORKLOADS)}")
    options.rows = [n for n in WORKLOADS if any(fnmatch.fnmatch(n, p) for p in options.rows)]
    return options


def ablations() -> dict[str, str]:
    steps = registry.default(Target.parse("cuda"))
    lowered_by = {step.lowers: step.name for step in steps}
    return {
        f"without {name}": ",".join(
            str(step) for step in steps if name not in (step.name, lowered_by.get(step.name))
        )
        for name in dict.fromkeys(step.name for step in steps if step.name not in lowered_by)
    }


def environment(options: argparse.Namespace) -> Environment:
    packages = ["jax", "flax", *["torch"] * options.torch]
    return {
        "device": jax.devices()[0].device_kind,
        "platform": " ".join(jax.devices()[0].client.platform_version.split()),
        "versions": {name: metadata.version(name) for name in packages},
        "tiny": options.tiny,
        "jobs": options.jobs,
    }


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(arguments)
    pipelines = {text: text for text in options.pipeline} | (ablations() if options.ablate else {})
    document = {"version": FORMAT_VERSION, **environment(options), "rows": {}}

    # Nothing is timed until all is compiled, since XLA tunes its kernels on the same device.
    with ThreadPoolExecutor(options.jobs) as compiler:
        rows = [
            Row(name, WORKLOADS[name](options.tiny), pipelines, compiler)
            for name in track(options.rows, "Lowering")
        ]
        for row in track(rows, "Compiling"):
            row.wait()

    succeeded = True
    while rows:
        row = rows.pop(0)
        print(f"Checking and timing {row.name}", flush=True)
        try:
            document["rows"][row.name] = measured = row.measure(
                options.rounds, others(row, options)
            )
        except jax.errors.JaxRuntimeError as error:
            succeeded = False
            print(f"{row.name} failed: {error}", file=sys.stderr)
            continue
        for label, variant in measured.items():
            if not variant.get("agrees", True):
                succeeded &= label == BY_HAND
                print(f"{row.name}, {label}: {variant['check']}", file=sys.stderr)
        if options.output:
            options.output.write_text(json.dumps(document, indent=1) + "\n")
    print(results.table(document))
    return int(not succeeded)


def others(row: Row, options: argparse.Namespace) -> dict[str, Call]:
    if not options.torch:
        return {}
    from benchmarks import in_torch

    return {"torch.compile": in_torch.compiled_step(row.workload)}


if __name__ == "__main__":
    sys.exit(main())
