// What stands between a product and its scale, or hides the scale.
//
// RUN: stablehlo-passes opt %s --fold-into-weights --split-input-file --verify-diagnostics | FileCheck %s

// No weights are scaled.
// CHECK-NOT: stablehlo.multiply {{.*}} : tensor<8x4xf32>

// The result is joined to another, as in DenseNet.
func.func @concatenated(%x: tensor<2x8xf32>, %w: tensor<8x4xf32>, %earlier: tensor<2x4xf32>, %scale: tensor<8xf32>) -> tensor<2x8xf32> {
  // expected-remark @below {{a concatenation stands between the product and its per-channel scale}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<2x8xf32>, tensor<8x4xf32>) -> tensor<2x4xf32>
  %both = stablehlo.concatenate %y, %earlier, dim = 1 : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x8xf32>
  %scales = stablehlo.broadcast_in_dim %scale, dims = [1] : (tensor<8xf32>) -> tensor<2x8xf32>
  %scaled = stablehlo.multiply %both, %scales : tensor<2x8xf32>
  return %scaled : tensor<2x8xf32>
}

// -----

// A negative scale would turn this maximum into a minimum.
func.func @pooled(%x: tensor<6x8xf32>, %w: tensor<8x4xf32>, %scale: tensor<4xf32>) -> tensor<3x4xf32> {
  // expected-remark @below {{pooling stands between the product and its per-channel scale}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<6x8xf32>, tensor<8x4xf32>) -> tensor<6x4xf32>
  %lowest = stablehlo.constant dense<0xFF800000> : tensor<f32>
  %pooled = "stablehlo.reduce_window"(%y, %lowest) ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %max = stablehlo.maximum %a, %b : tensor<f32>
    stablehlo.return %max : tensor<f32>
  }) {window_dimensions = array<i64: 2, 1>, window_strides = array<i64: 2, 1>} : (tensor<6x4xf32>, tensor<f32>) -> tensor<3x4xf32>
  %scales = stablehlo.broadcast_in_dim %scale, dims = [1] : (tensor<4xf32>) -> tensor<3x4xf32>
  %scaled = stablehlo.multiply %pooled, %scales : tensor<3x4xf32>
  return %scaled : tensor<3x4xf32>
}

// -----

// The scaling has an annotation.
!result = tensor<2x4xf32>
func.func @annotated(%x: tensor<2x8xf32>, %w: tensor<8x4xf32>, %scale: tensor<4xf32>) -> !result {
  // expected-remark @below {{multiply carries mhlo.frontend_attributes (group)}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<2x8xf32>, tensor<8x4xf32>) -> !result
  %scales = stablehlo.broadcast_in_dim %scale, dims = [1] : (tensor<4xf32>) -> !result
  %scaled = stablehlo.multiply %y, %scales {mhlo.frontend_attributes = {group = "1"}} : !result
  return %scaled : !result
}

// -----

// The batch size is symbolic.
!result = tensor<?x4xf32>
func.func @symbolic(%x: tensor<?x8xf32>, %w: tensor<8x4xf32>, %scale: tensor<4xf32>, %shape: tensor<2xi32>) -> !result {
  // expected-remark @below {{is not a plain tensor of a static shape}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<?x8xf32>, tensor<8x4xf32>) -> !result
  %scales = stablehlo.dynamic_broadcast_in_dim %scale, %shape, dims = [1] : (tensor<4xf32>, tensor<2xi32>) -> !result
  %scaled = stablehlo.multiply %y, %scales : !result
  return %scaled : !result
}
