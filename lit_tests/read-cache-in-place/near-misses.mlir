// RUN: stablehlo-passes opt %s -p read-cache-in-place --split-input-file --verify-diagnostics

func.func @scores(%q: tensor<1x2x3x4xi32>, %k: tensor<1x16x2x4xi32>) -> tensor<1x2x3x16xi32> {
  // expected-remark @below {{the product is not of floats}}
  %s = stablehlo.dot_general %q, %k, batching_dims = [0, 1] x [0, 2], contracting_dims = [3] x [3]
      : (tensor<1x2x3x4xi32>, tensor<1x16x2x4xi32>) -> tensor<1x2x3x16xi32>
  return %s : tensor<1x2x3x16xi32>
}

// -----

module attributes {mhlo.num_partitions = 2 : i32} {
sdy.mesh @mesh = <["x"=2]>
func.func @main(%q: tensor<1x2x3x4xf32>, %k: tensor<1x16x2x4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {}, {"x"}, {}]>}) -> tensor<1x2x3x16xf32> {
  // expected-remark @below {{its heads, positions or depth are sharded}}
  %s = stablehlo.dot_general %q, %k, batching_dims = [0, 1] x [0, 2], contracting_dims = [3] x [3]
      : (tensor<1x2x3x4xf32>, tensor<1x16x2x4xf32>) -> tensor<1x2x3x16xf32>
  return %s : tensor<1x2x3x16xf32>
}
}
