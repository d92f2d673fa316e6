"""Makes a module round more finely, so that it can judge the rounding of others."""

from stablehlo_passes.ir import attributes, traits, types
from stablehlo_passes.ir.builder import Builder
from stablehlo_passes.ir.graph import Module, Op, Value
from stablehlo_passes.ir.ops import Function
from stablehlo_passes.ir.precision import has_type
from stablehlo_passes.ir.types import DType

_HIGHEST = attributes.Assembly("[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]")
# These depend on a value's bits, or on a type that is fixed elsewhere.
_BOUND_TO_THEIR_TYPES = """
    bitcast_convert complex constant custom_call fft get_tuple_element imag infeed outfeed real recv
    rng rng_bit_generator send tuple uniform_dequantize uniform_quantize
"""
_OPAQUE = {f"stablehlo.{name}" for name in _BOUND_TO_THEIR_TYPES.split()}
_OPAQUE |= {"sdy.constant", "chlo.constant", "chlo.next_after"}


def widen(module: Module, wide: DType) -> None:
    """Compute in `wide` whatever is computed in a narrower float. `main` keeps its signature."""
    narrow = [dtype for dtype in (*types.HALF_TYPES, types.F32) if dtype != wide]
    builder = Builder(module)

    def retype(value: Value) -> None:
        if has_type(value, *narrow):
            value.set_type(value.type.with_dtype(wide))

    def convert_uses(value: Value) -> None:
        if has_type(value, *narrow):
            uses, converted = value.uses, builder.convert(value, wide)
            for use in uses:
                use.op.raw.operands[use.position] = converted.raw

    main = module.symbols["main"].regions[0]
    ops = module.body.walk()
    opaque = {op for op in ops if _is_opaque(op)} | {main.terminator}
    kept_types = {op: [x.dtype if x.is_static else None for x in op.operands] for op in opaque}
    for op in ops:
        if op in opaque:
            if op.results:
                builder.insert_after(op)
            for result in op.results:
                convert_uses(result)
            continue
        for value in (*op.results, *(x for b in op.regions if b != main for x in b.arguments)):
            retype(value)
        if op.short_name in traits.PRODUCTS and has_type(op.result, wide):
            op.raw.attributes["precision_config"] = attributes.encode(_HIGHEST, module.context)
            if "algorithm" in op.attribute_names:
                del op.raw.attributes["algorithm"]
    builder.insert_before(main.ops[0])
    for argument in main.arguments:
        convert_uses(argument)
    for op, dtypes in kept_types.items():
        builder.insert_before(op)
        for position, (operand, dtype) in enumerate(zip(op.operands, dtypes, strict=True)):
            if dtype is not None:
                op.raw.operands[position] = builder.convert(operand, dtype).raw
    for function in module.find(Function):
        if function.regions:
            function.update_signature()


def _is_opaque(op: Op) -> bool:
    if op.name in _OPAQUE or not op.name.startswith(("stablehlo.", "chlo.", "func.", "sdy.")):
        return True
    return not op.regions and any(x.is_static and x.dtype.kind == "c" for x in op.operands)
