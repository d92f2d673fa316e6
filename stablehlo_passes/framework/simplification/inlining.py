"""Inlines calls and known branches. MLIR's inliner leaves `func.call` alone in jaxlib's build."""

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.evaluation import taken_branch
from stablehlo_passes.io import limits
from stablehlo_passes.ir import Op, Rewriter, annotations
from stablehlo_passes.ir.ops import Call, Function


def inline_calls(rewriter: Rewriter, near_misses: dict[Op, str]) -> int:
    """Gives the number of calls inlined, and notes those that an annotation keeps."""
    functions = {
        name: op
        for name, op in rewriter.module.symbols.items()
        if isinstance(op, Function) and len(op.regions) == 1 and not op.attribute("no_inline")
    }
    on_functions = {name: _unknown_annotations(op) for name, op in functions.items()}
    count = 0
    for calls in limits.check_calls(rewriter.module).values():
        for call in calls:
            if not isinstance(call, Call) or call.callee not in functions:
                continue
            if unknown := dict.fromkeys(_unknown_annotations(call) + on_functions[call.callee]):
                listed = " and ".join(unknown)
                near_misses[call] = f"inlining @{call.callee} would lose {listed}"
            elif not call.attribute("no_inline"):
                rewriter.inline(call, functions[call.callee])
                count += 1
    return count


def take_known_branches(rewriter: Rewriter) -> int:
    """As in an export for several platforms, once the platform is known. Gives the count."""
    count, constants = 0, ConstantValues()
    for op in rewriter.module.body.walk():
        if op.is_erased or op.short_name not in ("case", "if") or op.wall:
            continue
        if (selector := constants.array(op.operand)) is not None:
            branch = taken_branch(op, selector)
            results = branch.returned
            rewriter.move_before(branch.ops[:-1], op)
            rewriter.replace(op, *results)
            count += 1
    return count


def _unknown_annotations(op: Call | Function) -> list[str]:
    """With the shardings, layouts and memory kinds of the arguments and results."""
    entries = (*op.attribute("arg_attrs", ()), *op.attribute("res_attrs", ()))
    on_signature = annotations.unknown_among(item for entry in entries for item in entry.items())
    return annotations.unknown_on(op.raw) + on_signature
