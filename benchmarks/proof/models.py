"""The benchmark's rows as items: under JAX, and under `torch.compile`."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.proof.items import Item, Outcome, Result, Turn, lacking
from benchmarks.results_file import BY_HAND, STOCK, TORCH, speed_up, torch_variants
from benchmarks.rows import Row
from benchmarks.workloads import IN_F32, WORKLOADS
from stablehlo_passes.runtime.timing import time_interleaved

FIRST = "bert-infer-64x512"
"""A whole model that compiles quickly: it has no gradient, and no convolution to tune."""
HEADLINES = (
    "gpt2-train-16x1024",
    "gpt2-f32-train-8x1024",
    "gpt2-train-2x4096",
    "vit-train-128",
    "bert-f32-train-32x512",
    "resnet50-infer-256",
)
OTHERS = tuple(name for name in WORKLOADS if name not in (FIRST, *HEADLINES))

CORES = 4
"""A row has about as many programs."""
_REHEARSED = (FIRST, "resnet50-f32-infer-128", "conv250-64")
_REHEARSED_IN_TORCH = "conv250-64"


def rounds(tiny: bool) -> int:
    return 2 if tiny else 7


def row_item(name: str, tiny: bool) -> Item:
    return Item(f"row/{name}", partial(measure, name, tiny, {}), CORES, name in _REHEARSED)


def torch_items(name: str, tiny: bool) -> list[Item]:
    return [
        Item(
            f"torch/{name}{variant.removeprefix(TORCH).replace(', ', '/')}",
            partial(_measure_in_torch, name, tiny, variant),
            CORES,
            name == _REHEARSED_IN_TORCH,
        )
        for variant in torch_variants(name in IN_F32)
    ]


def measure(name: str, tiny: bool, pipelines: Mapping[str, str], turn: Turn) -> Result:
    turn.begin("lowering")
    compiler = ThreadPoolExecutor(CORES)  # The process is killed at the item's end, and this too.
    row = Row(name, WORKLOADS[name](tiny), pipelines, compiler)
    turn.begin("compiling")
    row.wait()
    turn.take_device()
    turn.begin("checking the results")
    variants = row.measure(rounds(tiny), {}, turn.timing)

    data = {"row": name, "variants": variants}
    for label, variant in variants.items():
        if label != BY_HAND and not variant.get("agrees", True):
            return Result(Outcome.FAILED, f"{label}: {variant['check']}", data)
    gains = [f"{label} {speed_up(variants, label):.2f}x" for label in variants if label != STOCK]
    detail = f"{STOCK} {variants[STOCK]['ms']:.2f} ms; {', '.join(gains)}"
    return Result(Outcome.PASSED, detail, data)


def _measure_in_torch(name: str, tiny: bool, variant: str, turn: Turn) -> Result:
    if result := lacking("torch"):
        return result
    turn.begin("compiling")
    import torch

    from benchmarks import in_torch

    if not tiny and not torch.cuda.is_available():
        return Result(Outcome.SKIPPED, "this build of PyTorch finds no GPU")
    call = in_torch.compiled_step(WORKLOADS[name](tiny), variant)
    torch.cuda.empty_cache()  # The activations of its first run, which others may need meanwhile.
    turn.take_device()
    with turn.timing():
        [timing] = time_interleaved({variant: call}, rounds(tiny)).values()
    variants = {variant: {"ms": timing.median * 1e3, "spread": timing.spread}}
    return Result(Outcome.PASSED, str(timing), {"row": name, "variants": variants})
