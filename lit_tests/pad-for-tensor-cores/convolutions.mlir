// RUN: stablehlo-passes opt %s --pad-for-tensor-cores --split-input-file --verify-diagnostics | FileCheck %s
// RUN: stablehlo-passes check %s -p pad-for-tensor-cores --split-input-file

// A forward convolution.
// CHECK-LABEL: func.func @main
// CHECK: stablehlo.convolution{{.*}}(tensor<2x6x6x32xbf16>, tensor<3x3x32x48xbf16>) -> tensor<2x4x4x48xbf16>
// CHECK: stablehlo.slice {{.*}} [0:2, 0:4, 0:4, 0:45]
func.func @main(%x: tensor<2x6x6x30xbf16>, %w: tensor<3x3x30x45xbf16>) -> tensor<2x4x4x45xbf16> {
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<2x6x6x30xbf16>, tensor<3x3x30x45xbf16>) -> tensor<2x4x4x45xbf16>
  return %y : tensor<2x4x4x45xbf16>
}

// -----

// A filter gradient: its "feature" is the model's batch of 15, which stays.
// CHECK-LABEL: func.func @main
// CHECK: stablehlo.convolution{{.*}}(tensor<15x6x6x32xf16>, tensor<15x4x4x48xf16>) -> tensor<3x3x32x48xf16>
func.func @main(%x: tensor<15x6x6x30xf16>, %w: tensor<15x4x4x45xf16>) -> tensor<3x3x30x45xf16> {
  %y = stablehlo.convolution(%x, %w) dim_numbers = [f, 0, 1, b]x[i, 0, 1, o]->[0, 1, b, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<15x6x6x30xf16>, tensor<15x4x4x45xf16>) -> tensor<3x3x30x45xf16>
  return %y : tensor<3x3x30x45xf16>
}

// -----

// Eight-bit types go to 16, in any rank and layout.
// CHECK-LABEL: func.func @main
// CHECK: stablehlo.convolution{{.*}}(tensor<1x48x7xi8>, tensor<16x48x3xi8>) -> tensor<1x16x5xi32>
func.func @main(%x: tensor<1x40x7xi8>, %w: tensor<16x40x3xi8>) -> tensor<1x16x5xi32> {
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<1x40x7xi8>, tensor<16x40x3xi8>) -> tensor<1x16x5xi32>
  return %y : tensor<1x16x5xi32>
}

// -----

// Only the side that is cheap to pad is padded.
// CHECK-LABEL: func.func @main
// CHECK: stablehlo.convolution{{.*}}(tensor<1x6x6x3xbf16>, tensor<3x3x3x16xbf16>)
func.func @main(%x: tensor<1x6x6x3xbf16>, %w: tensor<3x3x3x15xbf16>) -> tensor<1x4x4x15xbf16> {
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<1x6x6x3xbf16>, tensor<3x3x3x15xbf16>) -> tensor<1x4x4x15xbf16>
  return %y : tensor<1x4x4x15xbf16>
}

// -----

// CHECK-LABEL: func.func @main
// CHECK-NOT: stablehlo.pad
func.func @main(%x: tensor<1x6x6x3xbf16>, %w: tensor<3x3x3x16xbf16>) -> tensor<1x4x4x16xbf16> {
  // expected-remark @below {{padding the input channels from 3 to 8 would grow a tensor 2.67 times}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<1x6x6x3xbf16>, tensor<3x3x3x16xbf16>) -> tensor<1x4x4x16xbf16>
  return %y : tensor<1x4x4x16xbf16>
}

// -----

// CHECK-LABEL: func.func @main
// CHECK-NOT: stablehlo.pad
func.func @main(%x: tensor<1x6x6x30xbf16>, %w: tensor<3x3x15x30xbf16>) -> tensor<1x4x4x30xbf16> {
  // expected-remark @below {{the convolution is grouped}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 2 : i64}
      : (tensor<1x6x6x30xbf16>, tensor<3x3x15x30xbf16>) -> tensor<1x4x4x30xbf16>
  return %y : tensor<1x4x4x30xbf16>
}

// -----

// Neither a depthwise convolution nor one in f32 is a near miss.
// CHECK-LABEL: func.func @main
// CHECK-NOT: stablehlo.pad
func.func @main(%x: tensor<1x6x6x30xbf16>, %w: tensor<3x3x1x30xbf16>) -> tensor<1x4x4x30xbf16> {
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 30 : i64}
      : (tensor<1x6x6x30xbf16>, tensor<3x3x1x30xbf16>) -> tensor<1x4x4x30xbf16>
  return %y : tensor<1x4x4x30xbf16>
}

// -----

// CHECK-LABEL: func.func @main
// CHECK-NOT: stablehlo.pad
func.func @main(%x: tensor<1x6x6x30xf32>, %w: tensor<3x3x30x45xf32>) -> tensor<1x4x4x45xf32> {
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<1x6x6x30xf32>, tensor<3x3x30x45xf32>) -> tensor<1x4x4x45xf32>
  return %y : tensor<1x4x4x45xf32>
}
