// RUN: stablehlo-passes opt %s -p mixed-precision --target cuda:sm_75 --split-input-file --verify-diagnostics

!x = tensor<64x128xf32>
!w = tensor<128x128xf32>

func.func @product(%x: !x, %w: !w) -> !x {
  // expected-remark @below {{sm_75 has no tensor cores for bf16}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  return %y : !x
}
