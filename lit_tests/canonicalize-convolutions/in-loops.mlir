// RUN: stablehlo-passes opt %s -p 'canonicalize-convolutions{only-profitable}' --target cpu --split-input-file --verify-diagnostics | FileCheck %s
// RUN: stablehlo-passes opt %s -p 'canonicalize-convolutions{only-profitable}' --target cuda --split-input-file | FileCheck %s --check-prefix=GPU

// GPU-NOT: stablehlo.transpose

// XLA:CPU changes the first one's layout itself. In bf16 the second stays apart from its neighbours.
// CHECK-LABEL: @outside_and_inside
// CHECK: dim_numbers = [b, f, 0]
// CHECK: stablehlo.if
// CHECK: dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f]
// CHECK-NEXT: stablehlo.optimization_barrier
// With an infinite weight, the original runs.
// CHECK: stablehlo.if
// CHECK: dim_numbers = [b, f, 0]
func.func @outside_and_inside(%p: tensor<i1>, %x: tensor<1x16x128xbf16>, %w: tensor<16x16x3xbf16>) -> tensor<1x16x128xbf16> {
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[1, 1]]}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<1x16x128xbf16>, tensor<16x16x3xbf16>) -> tensor<1x16x128xbf16>
  %result = "stablehlo.if"(%p) ({
    %z = stablehlo.convolution(%y, %w) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[1, 1]]}
        {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
        : (tensor<1x16x128xbf16>, tensor<16x16x3xbf16>) -> tensor<1x16x128xbf16>
    stablehlo.return %z : tensor<1x16x128xbf16>
  }, {
    stablehlo.return %y : tensor<1x16x128xbf16>
  }) : (tensor<i1>) -> tensor<1x16x128xbf16>
  return %result : tensor<1x16x128xbf16>
}

// -----

// A stencil on one channel would become ten times slower.
// CHECK-LABEL: @stencil
// CHECK-NOT: stablehlo.transpose
func.func @stencil(%p: tensor<i1>, %x: tensor<1x1x65536xf32>, %w: tensor<1x1x3xf32>) -> tensor<1x1x65536xf32> {
  %result = "stablehlo.if"(%p) ({
    // expected-remark @below {{it would not pay}}
    %y = stablehlo.convolution(%x, %w) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {pad = [[1, 1]]}
        {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
        : (tensor<1x1x65536xf32>, tensor<1x1x3xf32>) -> tensor<1x1x65536xf32>
    stablehlo.return %y : tensor<1x1x65536xf32>
  }, {
    stablehlo.return %x : tensor<1x1x65536xf32>
  }) : (tensor<i1>) -> tensor<1x1x65536xf32>
  return %result : tensor<1x1x65536xf32>
}
