// RUN: stablehlo-passes opt %s -p flatten-biases --split-input-file --verify-diagnostics

module attributes {mhlo.num_partitions = 2 : i32} {
sdy.mesh @mesh = <["x"=2]>
func.func @main(%x: tensor<8x4xf32>, %w: tensor<4x2x6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {}, {"x"}]>}, %b: tensor<2x6xf32>) -> tensor<8x2x6xf32> {
  // expected-remark @below {{joining sharded dimensions would add communication}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
      : (tensor<8x4xf32>, tensor<4x2x6xf32>) -> tensor<8x2x6xf32>
  %bias = stablehlo.broadcast_in_dim %b, dims = [1, 2] : (tensor<2x6xf32>) -> tensor<8x2x6xf32>
  %sum = stablehlo.add %y, %bias : tensor<8x2x6xf32>
  return %sum : tensor<8x2x6xf32>
}
}
