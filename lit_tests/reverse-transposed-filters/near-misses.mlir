// RUN: stablehlo-passes opt %s -p reverse-transposed-filters --split-input-file --verify-diagnostics

func.func @grouped(%x: tensor<1x4x4xf32>, %w: tensor<2x2x4xf32>) -> tensor<1x8x4xf32> {
  // expected-remark @below {{only without groups, strides and dilation}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[1, 1]], lhs_dilate = [2]}
      {batch_group_count = 1 : i64, feature_group_count = 2 : i64}
      : (tensor<1x4x4xf32>, tensor<2x2x4xf32>) -> tensor<1x8x4xf32>
  return %y : tensor<1x8x4xf32>
}

// -----

func.func @wide_padding(%x: tensor<1x4x3xf32>, %w: tensor<2x3x5xf32>) -> tensor<1x10x5xf32> {
  // expected-remark @below {{the backward kernel needs a padding from 0}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[2, 2]], lhs_dilate = [2]}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<1x4x3xf32>, tensor<2x3x5xf32>) -> tensor<1x10x5xf32>
  return %y : tensor<1x10x5xf32>
}
