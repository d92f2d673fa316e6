// RUN: stablehlo-passes opt %s -p fold-gates --split-input-file | FileCheck %s
// RUN: stablehlo-passes check %s -p fold-gates --split-input-file

// The gate scales each image's copy of the weights, in f32.
// CHECK-LABEL: @excite
// CHECK: stablehlo.multiply {{.*}} : tensor<2x4x2xf32>
// CHECK: stablehlo.dot_general %arg0, %{{.*}}, batching_dims = [0] x [0]
func.func @excite(%x: tensor<2x16x4xbf16>, %w: tensor<1x4x2xbf16>, %gate: tensor<2x4xbf16>) -> tensor<2x16x2xbf16> {
  %spread = stablehlo.broadcast_in_dim %gate, dims = [0, 2] : (tensor<2x4xbf16>) -> tensor<2x16x4xbf16>
  %gated = stablehlo.multiply %x, %spread : tensor<2x16x4xbf16>
  %y = stablehlo.convolution(%gated, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x16x4xbf16>, tensor<1x4x2xbf16>) -> tensor<2x16x2xbf16>
  return %y : tensor<2x16x2xbf16>
}
