// RUN: env NVIDIA_TF32_OVERRIDE=0 stablehlo-passes opt %s --raise-attention --verify-diagnostics | FileCheck %s

// The environment asks for all of f32's digits in every product.
// CHECK-NOT: stablehlo.composite
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @f32(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{NVIDIA_TF32_OVERRIDE=0 asks for full precision}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}
