// RUN: stablehlo-passes opt %s --fold-into-weights --split-input-file --verify-diagnostics | FileCheck %s
// RUN: stablehlo-passes check %s --fold-into-weights --split-input-file

// The f32 weights are scaled before their convert, and the bias is added in bf16.
// CHECK-LABEL: func.func @main
// CHECK: %[[SCALED:.*]] = stablehlo.multiply %arg1, %{{.*}} : tensor<1x1x3x4xf32>
// CHECK: %[[KERNEL:.*]] = stablehlo.convert %[[SCALED]]
// CHECK: %[[CONV:.*]] = stablehlo.convolution(%arg0, %[[KERNEL]])
// CHECK: %[[SUM:.*]] = stablehlo.add %[[CONV]], %{{.*}} : tensor<2x4x4x4xbf16>
// CHECK-NEXT: return %[[SUM]]
func.func @main(%x: tensor<2x4x4x3xbf16>, %w: tensor<1x1x3x4xf32>, %s: tensor<4xf32>, %b: tensor<4xf32>) -> tensor<2x4x4x4xbf16> {
  %k = stablehlo.convert %w : (tensor<1x1x3x4xf32>) -> tensor<1x1x3x4xbf16>
  %c = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x4x4x3xbf16>, tensor<1x1x3x4xbf16>) -> tensor<2x4x4x4xbf16>
  %wide = stablehlo.convert %c : (tensor<2x4x4x4xbf16>) -> tensor<2x4x4x4xf32>
  %mean = stablehlo.broadcast_in_dim %b, dims = [3] : (tensor<4xf32>) -> tensor<2x4x4x4xf32>
  %centred = stablehlo.subtract %wide, %mean : tensor<2x4x4x4xf32>
  %scale = stablehlo.broadcast_in_dim %s, dims = [3] : (tensor<4xf32>) -> tensor<2x4x4x4xf32>
  %scaled = stablehlo.multiply %centred, %scale : tensor<2x4x4x4xf32>
  %y = stablehlo.convert %scaled : (tensor<2x4x4x4xf32>) -> tensor<2x4x4x4xbf16>
  return %y : tensor<2x4x4x4xbf16>
}

// -----

// CHECK-LABEL: func.func @main
// CHECK: stablehlo.convolution
// CHECK-NOT: batch_norm_inference
// CHECK: return
func.func @main(%x: tensor<2x4x4x3xf32>, %w: tensor<1x1x3x4xf32>, %s: tensor<4xf32>, %b: tensor<4xf32>) -> tensor<2x4x4x4xf32> {
  %c = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x4x4x3xf32>, tensor<1x1x3x4xf32>) -> tensor<2x4x4x4xf32>
  %variance = stablehlo.abs %s : tensor<4xf32>
  %y = "stablehlo.batch_norm_inference"(%c, %s, %b, %b, %variance) {epsilon = 0.5 : f32, feature_index = 3 : i64}
      : (tensor<2x4x4x4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) -> tensor<2x4x4x4xf32>
  return %y : tensor<2x4x4x4xf32>
}

// -----

// In f16, known weights that fit are folded.
// CHECK-LABEL: func.func @main
// CHECK: %[[HALF:.*]] = stablehlo.convolution
// CHECK-NEXT: return %[[HALF]]
func.func @main(%x: tensor<2x4x4x3xf16>, %w: tensor<1x1x3x4xf16>, %s: tensor<4xf16>, %b: tensor<4xf16>) -> tensor<2x4x4x4xf16> {
  %k = stablehlo.constant dense<0.25> : tensor<1x1x3x4xf16>
  %g = stablehlo.constant dense<[1.0, 2.0, -3.0, 0.0]> : tensor<4xf16>
  %c = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x4x4x3xf16>, tensor<1x1x3x4xf16>) -> tensor<2x4x4x4xf16>
  %scale = stablehlo.broadcast_in_dim %g, dims = [3] : (tensor<4xf16>) -> tensor<2x4x4x4xf16>
  %y = stablehlo.multiply %c, %scale : tensor<2x4x4x4xf16>
  return %y : tensor<2x4x4x4xf16>
}
