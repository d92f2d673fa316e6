// RUN: stablehlo-passes opt %s -p 'unroll-depthwise{only-profitable}' --split-input-file --verify-diagnostics

func.func @f64(%x: tensor<1x8x4xf64>, %w: tensor<2x1x4xf64>) -> tensor<1x7x4xf64> {
  // expected-remark @below {{only f16, bf16 and f32 are unrolled}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 4 : i64}
      : (tensor<1x8x4xf64>, tensor<2x1x4xf64>) -> tensor<1x7x4xf64>
  return %y : tensor<1x7x4xf64>
}

// -----

func.func @transposed(%x: tensor<1x8x4xf32>, %w: tensor<2x1x4xf32>) -> tensor<1x14x4xf32> {
  // expected-remark @below {{the convolution is transposed}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {lhs_dilate = [2]}
      {batch_group_count = 1 : i64, feature_group_count = 4 : i64}
      : (tensor<1x8x4xf32>, tensor<2x1x4xf32>) -> tensor<1x14x4xf32>
  return %y : tensor<1x14x4xf32>
}

// -----

func.func @long(%x: tensor<1x64x4xf32>, %w: tensor<64x1x4xf32>) -> tensor<1x1x4xf32> {
  // expected-remark @below {{the filter has 64 taps}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 4 : i64}
      : (tensor<1x64x4xf32>, tensor<64x1x4xf32>) -> tensor<1x1x4xf32>
  return %y : tensor<1x1x4xf32>
}

// -----

func.func @many_reads(%x: tensor<1x32x4xf32>, %w: tensor<25x1x4xf32>) -> tensor<1x8x4xf32> {
  // expected-remark @below {{each input would be read 25 times}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 4 : i64}
      : (tensor<1x32x4xf32>, tensor<25x1x4xf32>) -> tensor<1x8x4xf32>
  return %y : tensor<1x8x4xf32>
}

// -----

func.func @alone(%x: tensor<1x8x4xf32>, %w: tensor<2x1x4xf32>) -> tensor<1x7x4xf32> {
  // expected-remark @below {{no elementwise op beside it}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 4 : i64}
      : (tensor<1x8x4xf32>, tensor<2x1x4xf32>) -> tensor<1x7x4xf32>
  return %y : tensor<1x7x4xf32>
}

// -----

module attributes {mhlo.num_partitions = 2 : i32} {
sdy.mesh @mesh = <["x"=2]>
func.func @main(%x: tensor<1x8x4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"x"}, {}]>}, %w: tensor<1x1x4xf32>) -> tensor<1x8x4xf32> {
  // expected-remark @below {{shifting a sharded image}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 4 : i64}
      : (tensor<1x8x4xf32>, tensor<1x1x4xf32>) -> tensor<1x8x4xf32>
  return %y : tensor<1x8x4xf32>
}
}
