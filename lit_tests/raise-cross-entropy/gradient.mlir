// RUN: stablehlo-passes opt %s -p raise-cross-entropy --split-input-file | FileCheck %s
// RUN: stablehlo-passes check %s -p raise-cross-entropy --split-input-file

!x = tensor<8x4xf32>
!w = tensor<4x6xf32>
!z = tensor<8x6xf32>
!rows = tensor<8xf32>

// The logarithm reads only one number for each token, and stays outside.
// CHECK: stablehlo.composite "stablehlo_passes.cross_entropy"
// CHECK-SAME: weight = 1
// CHECK: func.func private
// CHECK-NEXT: stablehlo.dot_general
func.func @main(%x: !x, %w: !w) -> (!rows, !w) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %z = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !z
  %exp = stablehlo.exponential %z : !z
  %sum = stablehlo.reduce(%exp init: %zero) applies stablehlo.add across dimensions = [1] : (!z, tensor<f32>) -> !rows
  %loss = stablehlo.log %sum : !rows
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (!rows) -> !z
  %dz = stablehlo.divide %exp, %sums : !z
  %dw = stablehlo.dot_general %x, %dz, contracting_dims = [0] x [0] : (!x, !z) -> !w
  return %loss, %dw : !rows, !w
}
