// RUN: stablehlo-passes opt %s -p 'mixed-precision{dtype=f16}' --split-input-file --verify-diagnostics

// The second product reads the weight the other way, as a backward pass does.
!x = tensor<64x128xf32>
!w = tensor<128x128xf32>

func.func @gradient(%x: !x, %w: !w) -> !x {
  %h = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  // expected-remark @below {{would underflow in f16 without loss scaling}}
  %y = stablehlo.dot_general %h, %w, contracting_dims = [1] x [1] : (!x, !w) -> !x
  return %y : !x
}
