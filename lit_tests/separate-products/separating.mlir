// RUN: stablehlo-passes opt %s -p separate-products --split-input-file | FileCheck %s
// RUN: stablehlo-passes check %s -p separate-products --split-input-file

// CHECK: stablehlo.dot_general %arg0, %arg1
// CHECK: %[[B:.*]]:2 = stablehlo.optimization_barrier %arg0, %arg2
// CHECK: stablehlo.dot_general %[[B]]#0, %[[B]]#1
func.func @projections(%x: tensor<8x4xf32>, %v: tensor<4x6xf32>, %w: tensor<4x6xf32>)
    -> (tensor<8x6xf32>, tensor<8x6xf32>) {
  %q = stablehlo.dot_general %x, %v, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4x6xf32>) -> tensor<8x6xf32>
  %k = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<8x4xf32>, tensor<4x6xf32>) -> tensor<8x6xf32>
  return %q, %k : tensor<8x6xf32>, tensor<8x6xf32>
}
