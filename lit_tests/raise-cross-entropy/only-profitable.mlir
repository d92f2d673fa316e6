// RUN: stablehlo-passes opt %s -p 'raise-cross-entropy{only-profitable}' --target cuda:sm_90 --split-input-file --verify-diagnostics

!x = tensor<1024x512xf32>
!w = tensor<512x65536xf32>
!z = tensor<1024x65536xf32>
!rows = tensor<1024xf32>

func.func @few_tokens(%x: !x, %w: !w) -> (!rows, !w) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  // expected-remark @below {{the logits are too small a part of the memory}}
  %z = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !z
  %exp = stablehlo.exponential %z : !z
  %sum = stablehlo.reduce(%exp init: %zero) applies stablehlo.add across dimensions = [1] : (!z, tensor<f32>) -> !rows
  %loss = stablehlo.log %sum : !rows
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (!rows) -> !z
  %dz = stablehlo.divide %exp, %sums : !z
  %dw = stablehlo.dot_general %x, %dz, contracting_dims = [0] x [0] : (!x, !z) -> !w
  return %loss, %dw : !rows, !w
}

// -----

!x = tensor<4096x512xf32>
!w = tensor<512x8192xf32>
!z = tensor<4096x8192xf32>
!rows = tensor<4096xf32>

func.func @small_logits(%x: !x, %w: !w) -> (!rows, !w) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  // expected-remark @below {{too small a part of the memory}}
  %z = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !z
  %exp = stablehlo.exponential %z : !z
  %sum = stablehlo.reduce(%exp init: %zero) applies stablehlo.add across dimensions = [1] : (!z, tensor<f32>) -> !rows
  %loss = stablehlo.log %sum : !rows
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (!rows) -> !z
  %dz = stablehlo.divide %exp, %sums : !z
  %dw = stablehlo.dot_general %x, %dz, contracting_dims = [0] x [0] : (!x, !z) -> !w
  return %loss, %dw : !rows, !w
}

// -----

!x = tensor<8192x16xf32>
!w = tensor<16x65536xf32>
!z = tensor<8192x65536xf32>
!rows = tensor<8192xf32>

func.func @narrow(%x: !x, %w: !w) -> (!rows, !w) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  // expected-remark @below {{chunks would save memory, but add}}
  %z = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !z
  %exp = stablehlo.exponential %z : !z
  %sum = stablehlo.reduce(%exp init: %zero) applies stablehlo.add across dimensions = [1] : (!z, tensor<f32>) -> !rows
  %loss = stablehlo.log %sum : !rows
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (!rows) -> !z
  %dz = stablehlo.divide %exp, %sums : !z
  %dw = stablehlo.dot_general %x, %dz, contracting_dims = [0] x [0] : (!x, !z) -> !w
  return %loss, %dw : !rows, !w
}
