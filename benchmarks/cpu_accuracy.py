"""The report's figure beside each gain that was measured on a CPU. It times nothing.

python -m benchmarks.cpu_accuracy RESULTS.json ...
"""

import argparse
from pathlib import Path

import jax

import stablehlo_passes as shp
from benchmarks import results_file
from benchmarks.catalog import CPU_ROWS


def reported_speed_up(name: str, tiny: bool) -> float | None:
    function, arguments = CPU_ROWS[name](tiny).abstract_program()
    return shp.rewrite(jax.jit(function).lower(*arguments), target="cpu").report.estimated_speed_up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path, help="as in docs/figures/cpu*.json")
    documents = [results_file.read(path) for path in parser.parse_args().files]
    print(f"{'row':34}measured  reported  ratio")
    for document in documents:
        for name, row in document["rows"].items():
            if name in CPU_ROWS and (reported := reported_speed_up(name, document["tiny"])):
                measured = results_file.speed_up(row, results_file.OURS)
                print(f"{name:34}{measured:8.2f}{reported:10.2f}{reported / measured:7.2f}")


if __name__ == "__main__":
    main()
