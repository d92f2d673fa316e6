// RUN: stablehlo-passes opt %s -p 'space-to-depth{only-profitable=true}' --target cuda --split-input-file --verify-diagnostics | FileCheck %s

// ResNet's stem, on a batch of 32.
// CHECK-LABEL: func.func @stem
// CHECK: stablehlo.convolution{{.*}}stride = [1, 1]
func.func @stem(%x: tensor<32x230x230x3xbf16>, %w: tensor<7x7x3x64xbf16>) -> tensor<32x112x112x64xbf16> {
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {stride = [2, 2]}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<32x230x230x3xbf16>, tensor<7x7x3x64xbf16>) -> tensor<32x112x112x64xbf16>
  return %y : tensor<32x112x112x64xbf16>
}

// -----

// The same in full precision, without tensor cores. From here on, nothing is rearranged.
// CHECK-LABEL: func.func @f32
// CHECK-NOT: stablehlo.transpose
func.func @f32(%x: tensor<32x230x230x3xf32>, %w: tensor<7x7x3x64xf32>) -> tensor<32x112x112x64xf32> {
  // expected-remark @below {{it would not pay}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {stride = [2, 2]}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64,
       precision_config = [#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]}
      : (tensor<32x230x230x3xf32>, tensor<7x7x3x64xf32>) -> tensor<32x112x112x64xf32>
  return %y : tensor<32x112x112x64xf32>
}

// -----

// The same on one small image.
func.func @one_image(%x: tensor<1x38x38x3xbf16>, %w: tensor<7x7x3x64xbf16>) -> tensor<1x16x16x64xbf16> {
  // expected-remark @below {{it would not pay}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {stride = [2, 2]}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<1x38x38x3xbf16>, tensor<7x7x3x64xbf16>) -> tensor<1x16x16x64xbf16>
  return %y : tensor<1x16x16x64xbf16>
}

// -----

// Over one channel and in one dimension, a filter's 4 terms would become 16.
func.func @audio(%x: tensor<128x65538x1xbf16>, %w: tensor<4x1x64xbf16>) -> tensor<128x32768x64xbf16> {
  // expected-remark @below {{it would not pay}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {stride = [2]}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<128x65538x1xbf16>, tensor<4x1x64xbf16>) -> tensor<128x32768x64xbf16>
  return %y : tensor<128x32768x64xbf16>
}
