// RUN: stablehlo-passes opt %s --fold-into-weights --split-input-file --verify-diagnostics | FileCheck %s
// RUN: stablehlo-passes check %s --fold-into-weights --split-input-file

// CHECK-LABEL: func.func @main
// CHECK: stablehlo.convolution(%arg0, %arg1)
func.func @main(%x: tensor<2x4x4x3xf32>, %w: tensor<1x1x3x4xf32>, %s: tensor<4xf32>, %b: tensor<4xf32>) -> tensor<2x4x4x4xf32> {
  // expected-remark @below {{the unscaled result has another user}}
  %c = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x4x4x3xf32>, tensor<1x1x3x4xf32>) -> tensor<2x4x4x4xf32>
  %scale = stablehlo.broadcast_in_dim %s, dims = [3] : (tensor<4xf32>) -> tensor<2x4x4x4xf32>
  %scaled = stablehlo.multiply %c, %scale : tensor<2x4x4x4xf32>
  %y = stablehlo.add %scaled, %c : tensor<2x4x4x4xf32>
  return %y : tensor<2x4x4x4xf32>
}

// -----

// CHECK-LABEL: func.func @main
// CHECK: stablehlo.convolution(%arg0, %arg1)
func.func @main(%x: tensor<2x4x4x3xf32>, %w: tensor<1x1x3x4xf32>, %s: tensor<4xf32>, %b: tensor<4xf32>) -> tensor<2x4x4x4xf32> {
  // expected-remark @below {{a ReLU stands between the product and its per-channel scale}}
  %c = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x4x4x3xf32>, tensor<1x1x3x4xf32>) -> tensor<2x4x4x4xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<2x4x4x4xf32>
  %relu = stablehlo.maximum %c, %zero : tensor<2x4x4x4xf32>
  %scale = stablehlo.broadcast_in_dim %s, dims = [3] : (tensor<4xf32>) -> tensor<2x4x4x4xf32>
  %y = stablehlo.multiply %relu, %scale : tensor<2x4x4x4xf32>
  return %y : tensor<2x4x4x4xf32>
}

// -----

// A scale along the width, or a division by the product, is no near miss.
// CHECK-LABEL: func.func @main
// CHECK: stablehlo.convolution(%arg0, %arg1)
func.func @main(%x: tensor<2x4x4x3xf32>, %w: tensor<1x1x3x4xf32>, %s: tensor<4xf32>, %b: tensor<4xf32>) -> tensor<2x4x4x4xf32> {
  %c = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x4x4x3xf32>, tensor<1x1x3x4xf32>) -> tensor<2x4x4x4xf32>
  %scale = stablehlo.broadcast_in_dim %s, dims = [2] : (tensor<4xf32>) -> tensor<2x4x4x4xf32>
  %y = stablehlo.multiply %c, %scale : tensor<2x4x4x4xf32>
  return %y : tensor<2x4x4x4xf32>
}

// -----

// CHECK-LABEL: func.func @main
// CHECK: stablehlo.convolution(%arg0, %arg1)
func.func @main(%x: tensor<2x4x4x3xf32>, %w: tensor<1x1x3x4xf32>, %s: tensor<4xf32>, %b: tensor<4xf32>) -> tensor<2x4x4x4xf32> {
  %c = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x4x4x3xf32>, tensor<1x1x3x4xf32>) -> tensor<2x4x4x4xf32>
  %scale = stablehlo.broadcast_in_dim %s, dims = [3] : (tensor<4xf32>) -> tensor<2x4x4x4xf32>
  %y = stablehlo.divide %scale, %c : tensor<2x4x4x4xf32>
  return %y : tensor<2x4x4x4xf32>
}

// -----

// The rounding to bf16 must stay.
// CHECK-LABEL: func.func @main
// CHECK: stablehlo.convolution(%arg0, %arg1)
func.func @main(%x: tensor<2x4x4x3xf32>, %w: tensor<1x1x3x4xf32>, %s: tensor<4xf32>, %b: tensor<4xf32>) -> tensor<2x4x4x4xf32> {
  // expected-remark @below {{the scale is in another region or precision}}
  %c = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x4x4x3xf32>, tensor<1x1x3x4xf32>) -> tensor<2x4x4x4xf32>
  %half = stablehlo.convert %c : (tensor<2x4x4x4xf32>) -> tensor<2x4x4x4xbf16>
  %wide = stablehlo.convert %half : (tensor<2x4x4x4xbf16>) -> tensor<2x4x4x4xf32>
  %scale = stablehlo.broadcast_in_dim %s, dims = [3] : (tensor<4xf32>) -> tensor<2x4x4x4xf32>
  %y = stablehlo.multiply %wide, %scale : tensor<2x4x4x4xf32>
  return %y : tensor<2x4x4x4xf32>
}

// -----

// CHECK-LABEL: func.func @main
// CHECK-NOT: stablehlo.{{multiply|divide}}
// CHECK: stablehlo.{{convolution|dot_general}}
func.func @main(%x: tensor<2x4x4x3xf32>, %w: tensor<1x1x3x4xf32>, %s: tensor<4xf32>, %b: tensor<4xf32>) -> tensor<2x4x4x4xf32> {
  %g = stablehlo.constant dense<[1.0, 0.0, 2.0, 3.0]> : tensor<4xf32>
  // expected-remark @below {{the scale or the shift is not finite}}
  %c = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x4x4x3xf32>, tensor<1x1x3x4xf32>) -> tensor<2x4x4x4xf32>
  %scale = stablehlo.broadcast_in_dim %g, dims = [3] : (tensor<4xf32>) -> tensor<2x4x4x4xf32>
  %y = stablehlo.divide %c, %scale : tensor<2x4x4x4xf32>
  return %y : tensor<2x4x4x4xf32>
}

// -----

// CHECK-LABEL: func.func @main
// CHECK-NOT: stablehlo.{{multiply|divide}}
// CHECK: stablehlo.{{convolution|dot_general}}
func.func @main(%x: tensor<2x4x4x3xf16>, %w: tensor<1x1x3x4xf16>, %s: tensor<4xf16>, %b: tensor<4xf16>) -> tensor<2x4x4x4xf16> {
  // expected-remark @below {{the folded values are not known and may overflow f16}}
  %c = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x4x4x3xf16>, tensor<1x1x3x4xf16>) -> tensor<2x4x4x4xf16>
  %scale = stablehlo.broadcast_in_dim %s, dims = [3] : (tensor<4xf16>) -> tensor<2x4x4x4xf16>
  %y = stablehlo.multiply %c, %scale : tensor<2x4x4x4xf16>
  return %y : tensor<2x4x4x4xf16>
}

// -----

// CHECK-LABEL: func.func @main
// CHECK-NOT: stablehlo.{{multiply|divide}}
// CHECK: stablehlo.{{convolution|dot_general}}
func.func @main(%x: tensor<2x4x4x3xf16>, %w: tensor<1x1x3x4xf16>, %s: tensor<4xf16>, %b: tensor<4xf16>) -> tensor<2x4x4x4xf16> {
  %k = stablehlo.constant dense<300.0> : tensor<1x1x3x4xf16>
  %g = stablehlo.constant dense<[1.0, 300.0, 1.0, 1.0]> : tensor<4xf16>
  // expected-remark @below {{the folded values overflow f16}}
  %c = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x4x4x3xf16>, tensor<1x1x3x4xf16>) -> tensor<2x4x4x4xf16>
  %scale = stablehlo.broadcast_in_dim %g, dims = [3] : (tensor<4xf16>) -> tensor<2x4x4x4xf16>
  %y = stablehlo.multiply %c, %scale : tensor<2x4x4x4xf16>
  return %y : tensor<2x4x4x4xf16>
}

// -----

// CHECK-LABEL: func.func @main
// CHECK-NOT: stablehlo.{{multiply|divide}}
// CHECK: stablehlo.{{convolution|dot_general}}
func.func @main(%x: tensor<2x4x4x3xf16>, %w: tensor<1x1x3x4xf16>, %s: tensor<4xf16>, %b: tensor<4xf16>) -> tensor<2x4x4x4xf16> {
  %k = stablehlo.constant dense<1.0e-3> : tensor<1x1x3x4xf16>
  %g = stablehlo.constant dense<[1.0, 1.0e-4, 1.0, 1.0]> : tensor<4xf16>
  // expected-remark @below {{the folded weights of a channel underflow f16}}
  %c = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x4x4x3xf16>, tensor<1x1x3x4xf16>) -> tensor<2x4x4x4xf16>
  %scale = stablehlo.broadcast_in_dim %g, dims = [3] : (tensor<4xf16>) -> tensor<2x4x4x4xf16>
  %y = stablehlo.multiply %c, %scale : tensor<2x4x4x4xf16>
  return %y : tensor<2x4x4x4xf16>
}

// -----

// CHECK-LABEL: func.func @main
// CHECK-NOT: stablehlo.{{multiply|divide}}
// CHECK: stablehlo.{{convolution|dot_general}}
func.func @main(%x: tensor<2x4x4x3xf16>, %w: tensor<1x1x3x4xf16>, %s: tensor<4xf16>, %b: tensor<4xf16>) -> tensor<2x4x4x4xf32> {
  %k = stablehlo.constant dense<1.0> : tensor<1x1x3x4xf16>
  %g = stablehlo.constant dense<[1.0, 6.0e4, 1.0, 1.0]> : tensor<4xf32>
  // expected-remark @below {{the scaled result is kept in a wider type}}
  %c = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x4x4x3xf16>, tensor<1x1x3x4xf16>) -> tensor<2x4x4x4xf16>
  %wide = stablehlo.convert %c : (tensor<2x4x4x4xf16>) -> tensor<2x4x4x4xf32>
  %scale = stablehlo.broadcast_in_dim %g, dims = [3] : (tensor<4xf32>) -> tensor<2x4x4x4xf32>
  %y = stablehlo.multiply %wide, %scale : tensor<2x4x4x4xf32>
  return %y : tensor<2x4x4x4xf32>
}

// -----

// CHECK-LABEL: func.func @main
// CHECK-NOT: stablehlo.{{multiply|divide}}
// CHECK: stablehlo.{{convolution|dot_general}}
func.func @main(%x: tensor<2x8xbf16>, %w: tensor<8x4xbf16>, %s: tensor<4xf32>) -> tensor<2x4xf32> {
  // expected-remark @below {{the product does not work in bf16, the type of the scaled weights}}
  %c = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<2x8xbf16>, tensor<8x4xbf16>) -> tensor<2x4xf32>
  %scale = stablehlo.broadcast_in_dim %s, dims = [1] : (tensor<4xf32>) -> tensor<2x4xf32>
  %y = stablehlo.multiply %c, %scale : tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}

// -----

// The features of this batch norm are the rows.
// CHECK-LABEL: func.func @main
// CHECK: stablehlo.batch_norm_inference
func.func @main(%x: tensor<4x4x3xf32>, %w: tensor<1x3x4xf32>, %s: tensor<4xf32>) -> tensor<4x4x4xf32> {
  %c = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<4x4x3xf32>, tensor<1x3x4xf32>) -> tensor<4x4x4xf32>
  %variance = stablehlo.abs %s : tensor<4xf32>
  %y = "stablehlo.batch_norm_inference"(%c, %s, %s, %s, %variance) {epsilon = 0.5 : f32, feature_index = 1 : i64}
      : (tensor<4x4x4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) -> tensor<4x4x4xf32>
  return %y : tensor<4x4x4xf32>
}
