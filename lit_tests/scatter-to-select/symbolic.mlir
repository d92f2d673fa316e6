// RUN: stablehlo-passes opt %s --scatter-to-select --verify-diagnostics | FileCheck %s

// The number of rows is symbolic.
// CHECK: stablehlo.scatter
func.func @main(%labels: tensor<?x1xi32>, %weights: tensor<?xf32>, %shape: tensor<2xi32>) -> tensor<?x6xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %zeros = stablehlo.dynamic_broadcast_in_dim %zero, %shape, dims = [] : (tensor<f32>, tensor<2xi32>) -> tensor<?x6xf32>
  // expected-remark @below {{is not a plain tensor of a static shape}}
  %rows = "stablehlo.scatter"(%zeros, %labels, %weights) ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %sum = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %sum : tensor<f32>
  }) {
    scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [1], input_batching_dims = [0],
      scatter_indices_batching_dims = [0], scatter_dims_to_operand_dims = [1], index_vector_dim = 1>
  } : (tensor<?x6xf32>, tensor<?x1xi32>, tensor<?xf32>) -> tensor<?x6xf32>
  return %rows : tensor<?x6xf32>
}
