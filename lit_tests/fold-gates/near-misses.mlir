// RUN: stablehlo-passes opt %s -p 'fold-gates{only-profitable}' --target cuda --split-input-file --verify-diagnostics

func.func @f16(%x: tensor<2x16x4xf16>, %w: tensor<1x4x2xf16>, %gate: tensor<2x4xf16>) -> tensor<2x16x2xf16> {
  %spread = stablehlo.broadcast_in_dim %gate, dims = [0, 2] : (tensor<2x4xf16>) -> tensor<2x16x4xf16>
  %gated = stablehlo.multiply %x, %spread : tensor<2x16x4xf16>
  // expected-remark @below {{could make the weights underflow}}
  %y = stablehlo.convolution(%gated, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x16x4xf16>, tensor<1x4x2xf16>) -> tensor<2x16x2xf16>
  return %y : tensor<2x16x2xf16>
}

// -----

func.func @small(%x: tensor<64x49x512xf32>, %w: tensor<1x512x128xf32>, %gate: tensor<64x512xf32>) -> tensor<64x49x128xf32> {
  %spread = stablehlo.broadcast_in_dim %gate, dims = [0, 2] : (tensor<64x512xf32>) -> tensor<64x49x512xf32>
  %gated = stablehlo.multiply %x, %spread : tensor<64x49x512xf32>
  // expected-remark @below {{it would not pay}}
  %y = stablehlo.convolution(%gated, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<64x49x512xf32>, tensor<1x512x128xf32>) -> tensor<64x49x128xf32>
  return %y : tensor<64x49x128xf32>
}

// -----

module attributes {mhlo.num_partitions = 2 : i32} {
sdy.mesh @mesh = <["x"=2]>
func.func @main(%x: tensor<2x16x4xf32>, %w: tensor<1x4x2xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {}, {"x"}]>}, %gate: tensor<2x4xf32>) -> tensor<2x16x2xf32> {
  %spread = stablehlo.broadcast_in_dim %gate, dims = [0, 2] : (tensor<2x4xf32>) -> tensor<2x16x4xf32>
  %gated = stablehlo.multiply %x, %spread : tensor<2x16x4xf32>
  // expected-remark @below {{the weights or the channels are sharded}}
  %y = stablehlo.convolution(%gated, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x16x4xf32>, tensor<1x4x2xf32>) -> tensor<2x16x2xf32>
  return %y : tensor<2x16x2xf32>
}
}
