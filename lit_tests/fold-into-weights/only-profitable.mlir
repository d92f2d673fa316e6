// RUN: stablehlo-passes opt %s -p 'fold-into-weights{only-profitable=true}' --target cuda --split-input-file --verify-diagnostics | FileCheck %s

// The weights are larger than the result, and neither they nor the scale are constants.
// CHECK-LABEL: func.func @few_rows
// CHECK: stablehlo.dot_general %arg0, %arg1
!result = tensor<2x4xf32>
func.func @few_rows(%x: tensor<2x8xf32>, %w: tensor<8x4xf32>, %scale: tensor<4xf32>) -> !result {
  // expected-remark @below {{it would not pay}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<2x8xf32>, tensor<8x4xf32>) -> !result
  %scales = stablehlo.broadcast_in_dim %scale, dims = [1] : (tensor<4xf32>) -> !result
  %scaled = stablehlo.multiply %y, %scales : !result
  return %scaled : !result
}

// -----

// The weights are stored in i8.
// CHECK-LABEL: func.func @quantized
// CHECK: %[[UNSCALED:.*]] = stablehlo.dot_general
// CHECK: stablehlo.multiply %[[UNSCALED]]
!result = tensor<64x4xf32>
func.func @quantized(%x: tensor<64x8xf32>, %stored: tensor<8x4xi8>, %scale: tensor<4xf32>) -> !result {
  %w = stablehlo.convert %stored : (tensor<8x4xi8>) -> tensor<8x4xf32>
  // expected-remark @below {{the weights are quantized}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<64x8xf32>, tensor<8x4xf32>) -> !result
  %scales = stablehlo.broadcast_in_dim %scale, dims = [1] : (tensor<4xf32>) -> !result
  %scaled = stablehlo.multiply %y, %scales : !result
  return %scaled : !result
}
