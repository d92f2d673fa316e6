// RUN: stablehlo-passes opt %s -p unroll-depthwise --split-input-file | FileCheck %s
// RUN: stablehlo-passes check %s -p unroll-depthwise --split-input-file

// Each tap reads a strided slice, and the sum is in f32.
// CHECK-LABEL: @two_taps
// CHECK-NOT: stablehlo.convolution
// CHECK: stablehlo.slice %arg0 [0:1, 0:7:2, 0:4]
// CHECK: stablehlo.slice %arg0 [0:1, 1:8:2, 0:4]
// CHECK: stablehlo.add {{.*}} : tensor<1x4x4xf32>
func.func @two_taps(%x: tensor<1x8x4xbf16>, %w: tensor<2x1x4xbf16>) -> tensor<1x4x4xbf16> {
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [2]}
      {batch_group_count = 1 : i64, feature_group_count = 4 : i64}
      : (tensor<1x8x4xbf16>, tensor<2x1x4xbf16>) -> tensor<1x4x4xbf16>
  return %y : tensor<1x4x4xbf16>
}
