// RUN: stablehlo-passes opt %s --canonicalize-convolutions --verify-diagnostics | FileCheck %s

// The batch size is symbolic.
// CHECK-NOT: stablehlo.transpose
func.func @main(%x: tensor<?x4x9xf32>, %w: tensor<6x4x3xf32>) -> tensor<?x6x7xf32> {
  // expected-remark @below {{is not a plain tensor of a static shape}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<?x4x9xf32>, tensor<6x4x3xf32>) -> tensor<?x6x7xf32>
  return %y : tensor<?x6x7xf32>
}
