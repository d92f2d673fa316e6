// Types, shapes and precisions that a fused kernel does not have.
//
// RUN: stablehlo-passes opt %s --raise-attention --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-NOT: stablehlo.composite

// The operands are f64.
!tokens = tensor<8x16xf64>
!scores = tensor<8x8xf32>
func.func @f64_operands(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{q, k or v is f64}}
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

// Only the softmax is in f64.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf64>
func.func @f64_softmax(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{the softmax runs in f64}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f64>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f64>) -> tensor<8xf64>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf64>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// The product gives its scores in f8.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @f8_scores(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{the scores are not computed in a float of 16 bits or more}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> tensor<8x8xf8E4M3FN>
  %logits = stablehlo.convert %scores : (tensor<8x8xf8E4M3FN>) -> !scores
  %e = stablehlo.exponential %logits : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// The probabilities are rounded to f8.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @f8_probabilities(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{can't apply a conversion to f8E4M3FN to the probabilities}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %rounded = stablehlo.convert %p : (!scores) -> tensor<8x8xf8E4M3FN>
  %weights = stablehlo.convert %rounded : (tensor<8x8xf8E4M3FN>) -> !scores
  %out = stablehlo.dot_general %weights, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// A product asks for all of f32's digits.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @highest_precision(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{has precision "highest"}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1], precision = [HIGHEST, HIGHEST] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// A product asks for three passes in bf16.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @algorithm(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{a product names its algorithm}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1], algorithm = <
    lhs_precision_type = bf16, rhs_precision_type = bf16, accumulation_type = f32, lhs_component_count = 1,
    rhs_component_count = 1, num_primitive_operations = 3, allow_imprecise_accumulation = false
  > : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// The length is symbolic, as `jax.export` allows.
!tokens = tensor<?x16xf32>
!scores = tensor<?x?xf32>
func.func @symbolic(%q: !tokens, %k: !tokens, %v: !tokens, %shape: tensor<2xi32>) -> !tokens {
  // expected-remark @below {{the shapes are symbolic}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<?xf32>
  %sums = stablehlo.dynamic_broadcast_in_dim %sum, %shape, dims = [0] : (tensor<?xf32>, tensor<2xi32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// The values have no elements.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @empty_values(%q: !tokens, %k: !tokens, %v: tensor<8x0xf32>) -> tensor<8x0xf32> {
  // expected-remark @below {{an operand is empty}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, tensor<8x0xf32>) -> tensor<8x0xf32>
  return %out : tensor<8x0xf32>
}
