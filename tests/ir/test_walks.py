"""The walks that passes share, and the rules by which values cross regions and calls."""

from stablehlo_passes.io import reading
from stablehlo_passes.ir.handovers import handovers
from stablehlo_passes.ir.ops import main_of
from stablehlo_passes.ir.walks import ops_before, reach, source_of, uses_after

TEXT = """
func.func private @declared(tensor<f32>) -> tensor<f32>
func.func private @same(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}
func.func @main(%x: tensor<f32>) -> tensor<f32> {
  %0 = stablehlo.negate %x : tensor<f32>
  %1 = stablehlo.abs %0 : tensor<f32>
  %2 = call @same(%1) : (tensor<f32>) -> tensor<f32>
  %3 = call @declared(%2) : (tensor<f32>) -> tensor<f32>
  return %3 : tensor<f32>
}
"""


def test_a_chain_is_walked_by_names_or_by_a_test():
    body = main_of(reading.read(TEXT)).body
    [x], (negate, absolute, call, *_) = body.arguments, body.ops
    for through in (("abs", "negate"), lambda op: op in (absolute, negate)):
        assert source_of(absolute.result, through) is x
        assert list(ops_before(absolute.result, through)) == [absolute, negate]
        assert uses_after(x, through) == [(call, 0)]
    assert source_of(absolute.result, ("abs",)) is negate.result


def test_reach_gives_the_nearest_first_and_ends_at_a_cycle_or_its_limit():
    graph = {0: [1, 2], 1: [3, None], 2: [0], 3: []}
    assert reach([0], graph.get) == [0, 1, 2, 3]
    assert reach([0], graph.get, limit=2) == [0, 1, 2]


def test_only_a_call_of_a_function_with_a_body_hands_values_over():
    module = reading.read(TEXT)
    negate, _, call, external, _ = main_of(module).body.ops
    body = module.symbols["same"].body
    expected = [(call, body.arguments), (body.terminator, call.results)]
    assert list(handovers(call, module.symbols)) == expected
    assert not [*handovers(external, module.symbols), *handovers(negate, module.symbols)]
