// RUN: stablehlo-passes opt %s -p 'canonicalize-convolutions{only-profitable pointwise-as-matmul}' --target cpu --split-input-file | FileCheck %s

// An input's gradient has the kernel transposed.
// CHECK-LABEL: @wide
// CHECK: %[[W:.*]] = stablehlo.reshape {{.*}} -> tensor<128x512xf32>
// CHECK: stablehlo.dot_general %arg0, %[[W]], contracting_dims = [2] x [0], precision = [HIGHEST, HIGHEST]
func.func @wide(%x: tensor<2x3136x128xf32>, %w: tensor<1x512x128xf32>) -> tensor<2x3136x512xf32> {
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, o, i]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64,
       precision_config = [#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]}
      : (tensor<2x3136x128xf32>, tensor<1x512x128xf32>) -> tensor<2x3136x512xf32>
  return %y : tensor<2x3136x512xf32>
}

// -----

// CHECK-LABEL: @narrow
// CHECK-NOT: stablehlo.dot_general
func.func @narrow(%x: tensor<2x3136x16xf32>, %w: tensor<1x16x128xf32>) -> tensor<2x3136x128xf32> {
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x3136x16xf32>, tensor<1x16x128xf32>) -> tensor<2x3136x128xf32>
  return %y : tensor<2x3136x128xf32>
}
