// RUN: stablehlo-passes opt %s -p mixed-precision --split-input-file | FileCheck %s
// RUN: stablehlo-passes check %s -p mixed-precision --split-input-file

!x = tensor<64x128xf32>
!w = tensor<128x128xf32>

// The bias is added in bf16, as cuBLAS fuses it. The tanh and the last result stay in f32.
// CHECK-LABEL: @layers
// CHECK: %[[H:.*]] = stablehlo.dot_general {{.*}} -> tensor<64x128xbf16>
// CHECK: stablehlo.add %[[H]], {{.*}} : tensor<64x128xbf16>
// CHECK: stablehlo.tanh {{.*}} : tensor<64x128xf32>
// CHECK: stablehlo.dot_general {{.*}} (tensor<64x128xbf16>, tensor<128x128xbf16>) -> tensor<64x128xf32>
func.func @layers(%x: !x, %w: !w, %b: tensor<128xf32>) -> !x {
  %h = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  %bias = stablehlo.broadcast_in_dim %b, dims = [1] : (tensor<128xf32>) -> !x
  %biased = stablehlo.add %h, %bias : !x
  %a = stablehlo.tanh %biased : !x
  %y = stablehlo.dot_general %a, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  return %y : !x
}

// -----

!x = tensor<64x128xf32>
!w = tensor<128x128xf32>

// The first result waits for the second, so their sum is the residual stream.
// CHECK-LABEL: @residual
// CHECK: stablehlo.add {{.*}} : tensor<64x128xbf16>
func.func @residual(%x: !x, %w: !w) -> !x {
  %h = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  %branch = stablehlo.dot_general %h, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  %sum = stablehlo.add %h, %branch : !x
  %y = stablehlo.dot_general %sum, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  return %y : !x
}

// -----

!x = tensor<64x128xf32>
!w = tensor<128x128xf32>

// The products read a rounded copy of the weight, and the update the weight itself.
// CHECK-LABEL: @update
// CHECK: %[[G:.*]] = stablehlo.dot_general {{.*}} -> tensor<128x128xf32>
// CHECK: stablehlo.subtract %arg1, %[[G]] : tensor<128x128xf32>
func.func @update(%x: !x, %w: !w) -> !w {
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  %gradient = stablehlo.dot_general %x, %y, contracting_dims = [0] x [0] : (!x, !x) -> !w
  %updated = stablehlo.subtract %w, %gradient : !w
  return %updated : !w
}
