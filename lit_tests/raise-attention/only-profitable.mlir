// RUN: stablehlo-passes opt %s -p 'raise-attention{only-profitable=true}' --target cuda:sm_90 --split-input-file --verify-diagnostics | FileCheck %s

// Long enough to pay.
// CHECK-LABEL: func.func @long
// CHECK: stablehlo.composite "stablehlo_passes.attention"
!tokens = tensor<128x64xbf16>
!scores = tensor<128x128xf32>
func.func @long(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<128xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<128xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// Too short. From here on, nothing is raised.
// CHECK-LABEL: func.func @short
// CHECK-NOT: stablehlo.composite
!tokens = tensor<8x64xbf16>
!scores = tensor<8x8xf32>
func.func @short(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{8x8 scores are too few for cuDNN to pay}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// Training in f32 on many short sequences.
!tokens = tensor<256x64x32xf32>
!scores = tensor<256x64x64xf32>
func.func @short_in_f32(%q: !tokens, %k: !tokens, %v: !tokens, %d_out: !tokens) -> (!tokens, !tokens) {
  // expected-remark @below {{it would not pay}}
  %scores = stablehlo.dot_general %q, %k, batching_dims = [0] x [0], contracting_dims = [2] x [2] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [2] : (!scores, tensor<f32>) -> tensor<256x64xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0, 1] : (tensor<256x64xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, batching_dims = [0] x [0], contracting_dims = [2] x [1] : (!scores, !tokens) -> !tokens
  %d_v = stablehlo.dot_general %p, %d_out, batching_dims = [0] x [0], contracting_dims = [1] x [1] : (!scores, !tokens) -> !tokens
  return %out, %d_v : !tokens, !tokens
}

// -----

// Dropout needs longer sequences.
!tokens = tensor<128x64xbf16>
!scores = tensor<128x128xf32>
func.func @short_with_dropout(%q: !tokens, %k: !tokens, %v: !tokens, %keep: tensor<128x128xi1>) -> !tokens {
  // expected-remark @below {{it would not pay}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<128xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<128xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %zeros = stablehlo.constant dense<0.0> : !scores
  %kept = stablehlo.select %keep, %p, %zeros : tensor<128x128xi1>, !scores
  %out = stablehlo.dot_general %kept, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// With large heads, dropout pays at no length.
!tokens = tensor<1024x128xbf16>
!scores = tensor<1024x1024xf32>
func.func @wide_with_dropout(%q: !tokens, %k: !tokens, %v: !tokens, %keep: tensor<1024x1024xi1>) -> !tokens {
  // expected-remark @below {{it would not pay}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<1024xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<1024xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %zeros = stablehlo.constant dense<0.0> : !scores
  %kept = stablehlo.select %keep, %p, %zeros : tensor<1024x1024xi1>, !scores
  %out = stablehlo.dot_general %kept, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// What cudnn-attention would decline is not raised either.
!tokens = tensor<128x512xbf16>
!scores = tensor<128x128xf32>
func.func @too_wide(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{the head size is 512}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<128xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<128xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}
