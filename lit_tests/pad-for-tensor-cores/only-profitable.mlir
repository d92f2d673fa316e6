// RUN: stablehlo-passes opt %s -p 'pad-for-tensor-cores{only-profitable=true}' --target cuda:sm_90 --split-input-file --verify-diagnostics | FileCheck %s

// GPT-2's vocabulary is padded to a multiple of 64.
// CHECK-LABEL: func.func @vocabulary
// CHECK: stablehlo.dot_general {{.*}} -> tensor<4096x50304xbf16>
func.func @vocabulary(%x: tensor<4096x768xbf16>, %w: tensor<768x50257xbf16>) -> tensor<4096xbf16> {
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<4096x768xbf16>, tensor<768x50257xbf16>) -> tensor<4096x50257xbf16>
  %lowest = stablehlo.constant dense<0xFF80> : tensor<bf16>
  %best = stablehlo.reduce(%y init: %lowest) applies stablehlo.maximum across dimensions = [1] : (tensor<4096x50257xbf16>, tensor<bf16>) -> tensor<4096xbf16>
  return %best : tensor<4096xbf16>
}

// -----

// Returned logits are computed in aligned pieces, so that no padded copy of them is needed.
// CHECK-LABEL: func.func @returned
// CHECK-NOT: tensor<4096x50304xbf16>
// CHECK: stablehlo.while
// CHECK: stablehlo.dot_general {{.*}} -> tensor<4096x3200xbf16>
// CHECK-NOT: tensor<4096x50304xbf16>
func.func @returned(%x: tensor<4096x768xbf16>, %w: tensor<768x50257xbf16>) -> tensor<4096x50257xbf16> {
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<4096x768xbf16>, tensor<768x50257xbf16>) -> tensor<4096x50257xbf16>
  return %y : tensor<4096x50257xbf16>
}

// -----

// The copies' launches would take longer than the product. From here on, nothing is padded.
// CHECK-LABEL: func.func @small
// CHECK-NOT: stablehlo.pad
func.func @small(%x: tensor<8x64xbf16>, %w: tensor<64x100xbf16>) -> tensor<8x100xbf16> {
  // expected-remark @below {{it would not pay}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<8x64xbf16>, tensor<64x100xbf16>) -> tensor<8x100xbf16>
  return %y : tensor<8x100xbf16>
}

// -----

// With few rows, as in decoding, copying the weights takes longer than the product.
func.func @few_rows(%x: tensor<16x768xbf16>, %w: tensor<768x50257xbf16>) -> tensor<16x50257xbf16> {
  // expected-remark @below {{it would not pay}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<16x768xbf16>, tensor<768x50257xbf16>) -> tensor<16x50257xbf16>
  return %y : tensor<16x50257xbf16>
}

// -----

// XLA pads an f8 product itself.
func.func @f8(%x: tensor<16x64xf8E4M3FN>, %w: tensor<64x100xf8E4M3FN>) -> tensor<16x100xbf16> {
  // expected-remark @below {{padding a matrix product in f8E4M3FN is left to XLA}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<16x64xf8E4M3FN>, tensor<64x100xf8E4M3FN>) -> tensor<16x100xbf16>
  return %y : tensor<16x100xbf16>
}

// -----

// XLA pads an f16 convolution itself.
func.func @f16(%x: tensor<1x8x8x30xf16>, %w: tensor<1x1x30x8xf16>) -> tensor<1x8x8x8xf16> {
  // expected-remark @below {{padding a convolution in f16 is left to XLA}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<1x8x8x30xf16>, tensor<1x1x30x8xf16>) -> tensor<1x8x8x8xf16>
  return %y : tensor<1x8x8x8xf16>
}
