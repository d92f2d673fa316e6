// RUN: stablehlo-passes opt %s -p 'unroll-depthwise{only-profitable}' --target cuda --split-input-file --verify-diagnostics

func.func @integers(%x: tensor<1x8x4xi32>, %w: tensor<2x1x4xi32>) -> tensor<1x7x4xi32> {
  // expected-remark @below {{only f16, bf16, f32 and f64 are unrolled}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 4 : i64}
      : (tensor<1x8x4xi32>, tensor<2x1x4xi32>) -> tensor<1x7x4xi32>
  return %y : tensor<1x7x4xi32>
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

func.func @long(%x: tensor<1x200x4xf32>, %w: tensor<200x1x4xf32>) -> tensor<1x1x4xf32> {
  // expected-remark @below {{the filter has 200 taps}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 4 : i64}
      : (tensor<1x200x4xf32>, tensor<200x1x4xf32>) -> tensor<1x1x4xf32>
  return %y : tensor<1x1x4xf32>
}

// -----

func.func @many_reads(%x: tensor<32768x64x512xf32>, %w: tensor<25x1x512xf32>) -> tensor<32768x40x512xf32> {
  // expected-remark @below {{it would not pay}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 512 : i64}
      : (tensor<32768x64x512xf32>, tensor<25x1x512xf32>) -> tensor<32768x40x512xf32>
  return %y : tensor<32768x40x512xf32>
}

// -----

func.func @many_reads_for_bf16(%x: tensor<32768x32x512xbf16>, %w: tensor<9x1x512xbf16>) -> tensor<32768x24x512xbf16> {
  // expected-remark @below {{it would not pay}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 512 : i64}
      : (tensor<32768x32x512xbf16>, tensor<9x1x512xbf16>) -> tensor<32768x24x512xbf16>
  return %y : tensor<32768x24x512xbf16>
}

// -----

func.func @after_silu(%x: tensor<32768x64x512xf32>, %w: tensor<16x1x512xf32>) -> tensor<32768x49x512xf32> {
  %gate = stablehlo.logistic %x : tensor<32768x64x512xf32>
  %silu = stablehlo.multiply %x, %gate : tensor<32768x64x512xf32>
  // expected-remark @below {{it would not pay}}
  %y = stablehlo.convolution(%silu, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 512 : i64}
      : (tensor<32768x64x512xf32>, tensor<16x1x512xf32>) -> tensor<32768x49x512xf32>
  return %y : tensor<32768x49x512xf32>
}

// -----

func.func @training(%x: tensor<32768x8x512xf32>, %w: tensor<2x1x512xf32>) -> tensor<2x1x512xf32> {
  // expected-remark @below {{the filter's gradient needs the input stored too}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 512 : i64}
      : (tensor<32768x8x512xf32>, tensor<2x1x512xf32>) -> tensor<32768x7x512xf32>
  %dy = stablehlo.add %y, %y : tensor<32768x7x512xf32>
  %dw = stablehlo.convolution(%x, %dy) dim_numbers = [f, 0, b]x[i, 0, o]->[0, b, f], window = {}
      {batch_group_count = 512 : i64, feature_group_count = 1 : i64}
      : (tensor<32768x8x512xf32>, tensor<32768x7x512xf32>) -> tensor<2x1x512xf32>
  return %dw : tensor<2x1x512xf32>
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
