// Masks that keep an attention from being raised.
//
// RUN: stablehlo-passes opt %s --raise-attention --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-NOT: stablehlo.composite

// A key whose score is -5 still gets some weight.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @mild_fill(%q: !tokens, %k: !tokens, %v: !tokens, %visible: tensor<8x8xi1>) -> !tokens {
  // expected-remark @below {{fill, -5, does not hide a key}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %fill = stablehlo.constant dense<-5.0> : !scores
  %logits = stablehlo.select %visible, %scores, %fill : tensor<8x8xi1>, !scores
  %e = stablehlo.exponential %logits : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// The fill is a whole tensor.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @tensor_as_fill(%q: !tokens, %k: !tokens, %v: !tokens, %visible: tensor<8x8xi1>, %fill: !scores) -> !tokens {
  // expected-remark @below {{masked scores are not filled with one number}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %logits = stablehlo.select %visible, %scores, %fill : tensor<8x8xi1>, !scores
  %e = stablehlo.exponential %logits : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// A bias after the mask lifts the last key back into view.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @bias_after_mask(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{a bias outweighs the mask's fill}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %query = stablehlo.iota dim = 0 : tensor<8x8xi32>
  %key = stablehlo.iota dim = 1 : tensor<8x8xi32>
  %visible = stablehlo.compare GE, %query, %key : (tensor<8x8xi32>, tensor<8x8xi32>) -> tensor<8x8xi1>
  %fill = stablehlo.constant dense<-1.0e4> : !scores
  %masked = stablehlo.select %visible, %scores, %fill : tensor<8x8xi1>, !scores
  %of_keys = stablehlo.constant dense<[0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0e4]> : tensor<8xf32>
  %bias = stablehlo.broadcast_in_dim %of_keys, dims = [1] : (tensor<8xf32>) -> !scores
  %logits = stablehlo.add %masked, %bias : !scores
  %e = stablehlo.exponential %logits : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// The mask may hide a whole row, and this softmax subtracts no maximum, so that row is 0 / 0.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @row_may_be_hidden(%q: !tokens, %k: !tokens, %v: !tokens, %visible: tensor<8x8xi1>) -> !tokens {
  // expected-remark @below {{if every query sees one, set the option assume-visible-key}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %fill = stablehlo.constant dense<-1.0e9> : !scores
  %logits = stablehlo.select %visible, %scores, %fill : tensor<8x8xi1>, !scores
  %e = stablehlo.exponential %logits : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// The mask hides whole queries, in the scores and again in the exponentials.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @hidden_queries(%q: !tokens, %k: !tokens, %v: !tokens, %real: tensor<8xi1>) -> !tokens {
  // expected-remark @below {{the softmax's sum is zero for the queries that a mask hides}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %visible = stablehlo.broadcast_in_dim %real, dims = [0] : (tensor<8xi1>) -> tensor<8x8xi1>
  %fill = stablehlo.constant dense<-1.0e9> : !scores
  %logits = stablehlo.select %visible, %scores, %fill : tensor<8x8xi1>, !scores
  %e = stablehlo.exponential %logits : !scores
  %zeros = stablehlo.constant dense<0.0> : !scores
  %kept = stablehlo.select %visible, %e, %zeros : tensor<8x8xi1>, !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%kept init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %kept, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// The mask multiplies the exponentials.
!tokens = tensor<2x8x16xf32>
!scores = tensor<2x8x8xf32>
func.func @masked_exponentials(%q: !tokens, %k: !tokens, %v: !tokens, %mask: !scores) -> !tokens {
  // expected-remark @below {{the exponentials are changed before they are summed}}
  %scores = stablehlo.dot_general %q, %k, batching_dims = [0] x [0], contracting_dims = [2] x [2] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %kept = stablehlo.multiply %e, %mask : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%kept init: %zero) applies stablehlo.add across dimensions = [2] : (!scores, tensor<f32>) -> tensor<2x8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0, 1] : (tensor<2x8xf32>) -> !scores
  %p = stablehlo.divide %kept, %sums : !scores
  %out = stablehlo.dot_general %p, %v, batching_dims = [0] x [0], contracting_dims = [2] x [1] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// A mask of floats on the probabilities might hold any numbers. One of booleans is dropout.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @float_mask(%q: !tokens, %k: !tokens, %v: !tokens, %mask: !scores) -> !tokens {
  // expected-remark @below {{the probabilities are multiplied by numbers that vary with both the query and the key}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %kept = stablehlo.multiply %p, %mask : !scores
  %out = stablehlo.dot_general %kept, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}
