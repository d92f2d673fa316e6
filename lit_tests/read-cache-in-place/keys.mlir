// RUN: stablehlo-passes opt %s -p read-cache-in-place --split-input-file | FileCheck %s
// RUN: stablehlo-passes check %s -p read-cache-in-place --split-input-file

// Three queries for each of two heads. Each gets zeros for the other head's part of a key.
// CHECK: stablehlo.select
// CHECK: stablehlo.dot_general {{.*}} batching_dims = [0] x [0], {{.*}} (tensor<1x6x8xf32>, tensor<1x16x8xf32>)
func.func @scores(%q: tensor<1x2x3x4xf32>, %k: tensor<1x16x2x4xf32>) -> tensor<1x2x3x16xf32> {
  %s = stablehlo.dot_general %q, %k, batching_dims = [0, 1] x [0, 2], contracting_dims = [3] x [3]
      : (tensor<1x2x3x4xf32>, tensor<1x16x2x4xf32>) -> tensor<1x2x3x16xf32>
  return %s : tensor<1x2x3x16xf32>
}
