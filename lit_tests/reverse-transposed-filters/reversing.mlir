// RUN: stablehlo-passes opt %s -p reverse-transposed-filters --split-input-file | FileCheck %s
// RUN: stablehlo-passes check %s -p reverse-transposed-filters --split-input-file

// CHECK-LABEL: @upsample
// CHECK: stablehlo.reverse %arg1, dims = [0]
// CHECK-NEXT: stablehlo.optimization_barrier
// CHECK-NEXT: %[[W:.*]] = stablehlo.reverse
// CHECK-NEXT: stablehlo.convolution(%arg0, %[[W]])
func.func @upsample(%x: tensor<1x4x3xf32>, %w: tensor<2x3x5xf32>) -> tensor<1x8x5xf32> {
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[1, 1]], lhs_dilate = [2]}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<1x4x3xf32>, tensor<2x3x5xf32>) -> tensor<1x8x5xf32>
  return %y : tensor<1x8x5xf32>
}
