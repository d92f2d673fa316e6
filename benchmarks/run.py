"""Time whole models under `jax.jit`, under our passes, and rewritten by hand.

python -m benchmarks.run [ROW ...] [--output FILE.json]
"""

import argparse
import fnmatch
import importlib.util
import math
import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import jax
from rich.progress import track

from benchmarks import results, results_file
from benchmarks.aliases import Call
from benchmarks.results_file import BY_HAND, Environment, Measurement
from benchmarks.rows import Row
from benchmarks.workloads import WORKLOADS
from stablehlo_passes import pipelines
from stablehlo_passes.errors import InputError
from stablehlo_passes.framework.target import Target

PROGRAMS_PER_ROW = 4
"""Stock, ours, by hand and in f32, as most rows have."""


def positive_integer(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("rows", nargs="*", default=["*"], help=f"names or patterns: {', '.join(WORKLOADS)}")
    add("--output", type=Path, help="a JSON file to create or extend; it is saved after each row")
    add("--tiny", action="store_true", help="small models, which also run on a CPU")
    add("--rounds", type=positive_integer, default=7)
    add(
        "--jobs",
        type=positive_integer,
        default=os.cpu_count() or 1,
        help="programs to compile at a time",
    )
    add("--pipeline", action="append", default=[], help="time this pipeline too")
    add("--ablate", action="store_true", help="time `default` without each of its passes too")
    add("--torch", action="store_true", help="time the same model under torch.compile too")
    options = parser.parse_args(arguments)
    for pattern in options.rows:
        if not fnmatch.filter(WORKLOADS, pattern):
            parser.error(f"no row matches '{pattern}'; the rows are {', '.join(WORKLOADS)}")
    if options.torch and not importlib.util.find_spec("torch"):
        parser.error("--torch needs PyTorch: pip install torch")
    options.rows = [n for n in WORKLOADS if any(fnmatch.fnmatch(n, p) for p in options.rows)]
    return options


def ablations() -> dict[str, str]:
    steps = pipelines.default(Target.parse("cuda"))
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


def groups(names: Sequence[str], jobs: int, programs_per_row: int) -> list[Sequence[str]]:
    """Each has just enough programs to keep every job busy."""
    size = math.ceil(jobs / programs_per_row)
    return [names[start : start + size] for start in range(0, len(names), size)]


@contextmanager
def reporting_failure(name: str, stage: str, failed: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception:
        failed.append(name)
        print(f"{name} failed while {stage}:\n{traceback.format_exc()}", file=sys.stderr)


def compile_group(
    names: Sequence[str],
    pipelines: Mapping[str, str],
    options: argparse.Namespace,
    failed: list[str],
) -> list[Row]:
    """Nothing is still compiling on return, since XLA tunes its kernels on the timed device."""
    rows = []
    compiler = ThreadPoolExecutor(options.jobs)
    try:
        for name in track(names, "Lowering"):
            with reporting_failure(name, "lowering", failed):
                rows.append(Row(name, WORKLOADS[name](options.tiny), pipelines, compiler))
        for row in track(rows, "Compiling"):
            with reporting_failure(row.name, "compiling", failed):
                row.wait()
    finally:
        compiler.shutdown(cancel_futures=True)
    return [row for row in rows if row.name not in failed]


def measure_rows(
    options: argparse.Namespace, failed: list[str]
) -> Iterator[tuple[str, dict[str, Measurement]]]:
    """A row that raises is added to `failed`, and skipped."""
    pipelines = {text: text for text in options.pipeline} | (ablations() if options.ablate else {})
    for names in groups(options.rows, options.jobs, PROGRAMS_PER_ROW + len(pipelines)):
        rows = compile_group(names, pipelines, options, failed)
        while rows:
            row = rows.pop(0)
            print(f"Checking and timing {row.name}", flush=True)
            with reporting_failure(row.name, "running", failed):
                measured = row.measure(options.rounds, others(row, options))
            if row.name not in failed:
                yield row.name, measured
            del row  # Or its weights and programs would stay while the next group compiles.


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(arguments)
    if options.torch:  # JAX would take three quarters of the GPU's memory at its start.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    document = results_file.new(environment(options))
    if options.output:
        try:
            document = results_file.open_to_extend(options.output, environment(options))
        except InputError as error:
            print(error, file=sys.stderr)
            return 2

    succeeded = True
    failed: list[str] = []
    for name, measured in measure_rows(options, failed):
        document["rows"][name] = measured
        for label, variant in measured.items():
            if not variant.get("agrees", True):
                succeeded &= label == BY_HAND
                print(f"{name}, {label}: {variant['check']}", file=sys.stderr)
        if options.output:
            try:
                results_file.write(options.output, document)
            except InputError as error:
                succeeded = False
                print(error, file=sys.stderr)
    print(results.report(document))
    for name in failed:
        kept = "; its figures are from an earlier run" if name in document["rows"] else ""
        print(f"{name} failed{kept}", file=sys.stderr)
    return int(bool(failed) or not succeeded)


def others(row: Row, options: argparse.Namespace) -> dict[str, Call]:
    if not options.torch:
        return {}
    from benchmarks import in_torch

    return {"torch.compile": in_torch.compiled_step(row.workload)}


if __name__ == "__main__":
    sys.exit(main())
