// What happens to the scores before the softmax, and keeps an attention from being raised.
//
// RUN: stablehlo-passes opt %s --raise-attention --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-NOT: stablehlo.composite

// One remark names every obstacle: here an op before the softmax and another after it.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @two_obstacles(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{can't apply sine to the scores. Also, fused attention can't apply sqrt to the probabilities}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %logits = stablehlo.sine %scores : !scores
  %e = stablehlo.exponential %logits : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %roots = stablehlo.sqrt %p : !scores
  %out = stablehlo.dot_general %roots, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// A tanh is a soft cap only if it comes before the bias.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @cap_after_bias(%q: !tokens, %k: !tokens, %v: !tokens, %bias: !scores) -> !tokens {
  // expected-remark @below {{soft-capped twice, or after a bias or a mask}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %biased = stablehlo.add %scores, %bias : !scores
  %logits = stablehlo.tanh %biased : !scores
  %e = stablehlo.exponential %logits : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// The scores are their own scale.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @squared(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{scaled by what depends on them}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %logits = stablehlo.multiply %scores, %scores : !scores
  %e = stablehlo.exponential %logits : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// A scale for each query can move to q, and one for each key to k. This one can move to neither.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @scale_for_each_pair(%q: !tokens, %k: !tokens, %v: !tokens, %scale: !scores) -> !tokens {
  // expected-remark @below {{the scores are multiplied by a tensor that varies with both the query and the key}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %logits = stablehlo.multiply %scores, %scale : !scores
  %e = stablehlo.exponential %logits : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// Two scales overflow when they are merged into one.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
!wide = tensor<8x8xf64>
func.func @infinite_scale(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{the scores are scaled by inf}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !wide
  %huge = stablehlo.constant dense<1.0e200> : !wide
  %once = stablehlo.multiply %scores, %huge : !wide
  %twice = stablehlo.multiply %once, %huge : !wide
  %logits = stablehlo.convert %twice : (!wide) -> !scores
  %e = stablehlo.exponential %logits : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// The first query's scores are overwritten, as by `scores.at[0].set(row)`.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @updated(%q: !tokens, %k: !tokens, %v: !tokens, %row: tensor<1x8xf32>) -> !tokens {
  // expected-remark @below {{a part of the scores is updated}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %start = stablehlo.constant dense<0> : tensor<i32>
  %logits = stablehlo.dynamic_update_slice %scores, %row, %start, %start : (!scores, tensor<1x8xf32>, tensor<i32>, tensor<i32>) -> !scores
  %e = stablehlo.exponential %logits : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// The scores are made symmetric.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @symmetric(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{combined with a rearrangement of themselves}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %transposed = stablehlo.transpose %scores, dims = [1, 0] : (!scores) -> !scores
  %logits = stablehlo.add %scores, %transposed : !scores
  %e = stablehlo.exponential %logits : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// After this reshape a row holds the scores of two queries.
!scores = tensor<6x4xf32>
func.func @reshaped(%q: tensor<4x16xf32>, %k: tensor<6x16xf32>, %v: tensor<4x16xf32>) -> tensor<6x16xf32> {
  // expected-remark @below {{a reshape mixes the axes of the scores}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (tensor<4x16xf32>, tensor<6x16xf32>) -> tensor<4x6xf32>
  %logits = stablehlo.reshape %scores : (tensor<4x6xf32>) -> !scores
  %e = stablehlo.exponential %logits : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<6xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<6xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, tensor<4x16xf32>) -> tensor<6x16xf32>
  return %out : tensor<6x16xf32>
}

// -----

// The softmax is in a branch, and the product is not.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @softmax_in_a_branch(%q: !tokens, %k: !tokens, %v: !tokens, %attends: tensor<i1>) -> !tokens {
  // expected-remark @below {{the scores are computed outside the loop or branch that takes their softmax}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %result = "stablehlo.if"(%attends) ({
    %e = stablehlo.exponential %scores : !scores
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
    %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
    %p = stablehlo.divide %e, %sums : !scores
    %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
    stablehlo.return %out : !tokens
  }, {
    stablehlo.return %v : !tokens
  }) : (tensor<i1>) -> !tokens
  return %result : !tokens
}

// -----

// The scores also weigh the values directly, before any softmax.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @linear_too(%q: !tokens, %k: !tokens, %v: !tokens) -> (!tokens, !tokens) {
  // expected-remark @below {{the scores are used by}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %linear = stablehlo.dot_general %scores, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out, %linear : !tokens, !tokens
}

// -----

// What is subtracted from the scores differs from key to key.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @column_maximum(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{not divided by exactly their own sum}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %lowest = stablehlo.constant dense<0xFF800000> : tensor<f32>
  %max = stablehlo.reduce(%scores init: %lowest) applies stablehlo.maximum across dimensions = [0] : (!scores, tensor<f32>) -> tensor<8xf32>
  %maxes = stablehlo.broadcast_in_dim %max, dims = [1] : (tensor<8xf32>) -> !scores
  %shifted = stablehlo.subtract %scores, %maxes : !scores
  %e = stablehlo.exponential %shifted : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}
