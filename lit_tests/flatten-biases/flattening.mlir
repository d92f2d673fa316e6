// RUN: stablehlo-passes opt %s -p flatten-biases --split-input-file | FileCheck %s
// RUN: stablehlo-passes check %s -p flatten-biases --split-input-file

// CHECK: stablehlo.broadcast_in_dim {{.*}} (tensor<12xf32>) -> tensor<8x12xf32>
// CHECK: stablehlo.add {{.*}} : tensor<8x12xf32>
func.func @heads(%x: tensor<8x4xf32>, %w: tensor<4x2x6xf32>, %b: tensor<2x6xf32>) -> tensor<8x2x6xf32> {
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
      : (tensor<8x4xf32>, tensor<4x2x6xf32>) -> tensor<8x2x6xf32>
  %bias = stablehlo.broadcast_in_dim %b, dims = [1, 2] : (tensor<2x6xf32>) -> tensor<8x2x6xf32>
  %sum = stablehlo.add %y, %bias : tensor<8x2x6xf32>
  return %sum : tensor<8x2x6xf32>
}
