// Gradients that the kernel does not give. The forward pass then stays too, since they read its softmax.
//
// RUN: stablehlo-passes opt %s --raise-attention --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-NOT: stablehlo.composite

// A `custom_vjp` leaves out the softmax's second term.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @custom_vjp(%q: !tokens, %k: !tokens, %v: !tokens, %d_out: !tokens) -> (!tokens, !tokens) {
  // expected-remark @below {{perhaps through a custom_vjp or a higher derivative}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  %d_p = stablehlo.dot_general %d_out, %v, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %d_scores = stablehlo.multiply %p, %d_p : !scores
  %d_q = stablehlo.dot_general %d_scores, %k, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out, %d_q : !tokens, !tokens
}

// -----

// A learned temperature comes after the bias, so its gradient needs the biased scores.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @late_temperature(%q: !tokens, %k: !tokens, %v: !tokens, %bias: !scores, %t: tensor<f32>, %d_out: !tokens) -> (!tokens, tensor<f32>) {
  // expected-remark @below {{a factor that is learned comes after a bias or a mask}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %biased = stablehlo.add %scores, %bias : !scores
  %ts = stablehlo.broadcast_in_dim %t, dims = [] : (tensor<f32>) -> !scores
  %logits = stablehlo.multiply %biased, %ts : !scores
  %e = stablehlo.exponential %logits : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  %d_p = stablehlo.dot_general %d_out, %v, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %weighted = stablehlo.multiply %p, %d_p : !scores
  %mean = stablehlo.reduce(%weighted init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %means = stablehlo.broadcast_in_dim %mean, dims = [0] : (tensor<8xf32>) -> !scores
  %centred = stablehlo.subtract %d_p, %means : !scores
  %d_logits = stablehlo.multiply %p, %centred : !scores
  %d_ts = stablehlo.multiply %d_logits, %biased : !scores
  %d_t = stablehlo.reduce(%d_ts init: %zero) applies stablehlo.add across dimensions = [0, 1] : (!scores, tensor<f32>) -> tensor<f32>
  return %out, %d_t : !tokens, tensor<f32>
}

// -----

// A temperature's gradient is summed over the batch alone, which leaves a number for each query and key.
!tokens = tensor<2x8x16xf32>
!scores = tensor<2x8x8xf32>
func.func @unsummed_temperature(%q: !tokens, %k: !tokens, %v: !tokens, %t: tensor<f32>, %d_out: !tokens) -> (!tokens, tensor<8x8xf32>) {
  // expected-remark @below {{the gradient of a factor on the scores is needed for each query and key}}
  %scores = stablehlo.dot_general %q, %k, batching_dims = [0] x [0], contracting_dims = [2] x [2] : (!tokens, !tokens) -> !scores
  %ts = stablehlo.broadcast_in_dim %t, dims = [] : (tensor<f32>) -> !scores
  %logits = stablehlo.multiply %scores, %ts : !scores
  %e = stablehlo.exponential %logits : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [2] : (!scores, tensor<f32>) -> tensor<2x8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0, 1] : (tensor<2x8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, batching_dims = [0] x [0], contracting_dims = [2] x [1] : (!scores, !tokens) -> !tokens
  %d_p = stablehlo.dot_general %d_out, %v, batching_dims = [0] x [0], contracting_dims = [2] x [2] : (!tokens, !tokens) -> !scores
  %weighted = stablehlo.multiply %p, %d_p : !scores
  %mean = stablehlo.reduce(%weighted init: %zero) applies stablehlo.add across dimensions = [2] : (!scores, tensor<f32>) -> tensor<2x8xf32>
  %means = stablehlo.broadcast_in_dim %mean, dims = [0, 1] : (tensor<2x8xf32>) -> !scores
  %centred = stablehlo.subtract %d_p, %means : !scores
  %d_logits = stablehlo.multiply %p, %centred : !scores
  %d_ts = stablehlo.multiply %d_logits, %scores : !scores
  %d_t = stablehlo.reduce(%d_ts init: %zero) applies stablehlo.add across dimensions = [0] : (!scores, tensor<f32>) -> tensor<8x8xf32>
  return %out, %d_t : !tokens, tensor<8x8xf32>
}

// -----

// The backward op takes v, which does not exist yet where its gradient is needed.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @late_values(%q: !tokens, %k: !tokens, %d_out: !tokens) -> !tokens {
  // expected-remark @below {{the values are computed only after their own gradient}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %d_v = stablehlo.dot_general %p, %d_out, contracting_dims = [0] x [0] : (!scores, !tokens) -> !tokens
  %v = stablehlo.tanh %d_v : !tokens
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// The second product has the form of v's gradient, but is wider than v.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
!wide = tensor<8x32xf32>
func.func @two_head_sizes(%q: !tokens, %k: !tokens, %v: !tokens, %d_out: !wide) -> (!tokens, !wide) {
  // expected-remark @below {{the products disagree on the head size}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  %d_v = stablehlo.dot_general %p, %d_out, contracting_dims = [0] x [0] : (!scores, !wide) -> !wide
  return %out, %d_v : !tokens, !wide
}

// -----

// The gradient of a factor on the probabilities is summed over the batch alone.
!tokens = tensor<2x8x16xf32>
!scores = tensor<2x8x8xf32>
func.func @unsummed_gate(%q: !tokens, %k: !tokens, %v: !tokens, %gate: tensor<f32>, %d_out: !tokens) -> (!tokens, tensor<8x8xf32>) {
  // expected-remark @below {{the gradient of a factor on the probabilities is needed for each query and key}}
  %scores = stablehlo.dot_general %q, %k, batching_dims = [0] x [0], contracting_dims = [2] x [2] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [2] : (!scores, tensor<f32>) -> tensor<2x8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0, 1] : (tensor<2x8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %gates = stablehlo.broadcast_in_dim %gate, dims = [] : (tensor<f32>) -> !scores
  %gated = stablehlo.multiply %p, %gates : !scores
  %out = stablehlo.dot_general %gated, %v, batching_dims = [0] x [0], contracting_dims = [2] x [1] : (!scores, !tokens) -> !tokens
  %d_gated = stablehlo.dot_general %d_out, %v, batching_dims = [0] x [0], contracting_dims = [2] x [2] : (!tokens, !tokens) -> !scores
  %d_gates = stablehlo.multiply %p, %d_gated : !scores
  %d_gate = stablehlo.reduce(%d_gates init: %zero) applies stablehlo.add across dimensions = [0] : (!scores, tensor<f32>) -> tensor<8x8xf32>
  return %out, %d_gate : !tokens, tensor<8x8xf32>
}

// -----

// The gradient of the scores is returned, and there is no bias whose gradient it could be.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @gradient_of_scores(%q: !tokens, %k: !tokens, %v: !tokens, %d_out: !tokens) -> (!tokens, !scores) {
  // expected-remark @below {{the backward pass is not one that the kernel computes}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  %d_p = stablehlo.dot_general %d_out, %v, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %weighted = stablehlo.multiply %p, %d_p : !scores
  %mean = stablehlo.reduce(%weighted init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %means = stablehlo.broadcast_in_dim %mean, dims = [0] : (tensor<8xf32>) -> !scores
  %centred = stablehlo.subtract %d_p, %means : !scores
  %d_logits = stablehlo.multiply %p, %centred : !scores
  return %out, %d_logits : !tokens, !scores
}

// -----

// The gradient of q goes straight through the soft cap, without the slope of its tanh.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @straight_through(%q: !tokens, %k: !tokens, %v: !tokens, %d_out: !tokens) -> (!tokens, !tokens) {
  // expected-remark @below {{the backward pass is not one that the kernel computes}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %logits = stablehlo.tanh %scores : !scores
  %e = stablehlo.exponential %logits : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  %d_p = stablehlo.dot_general %d_out, %v, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %weighted = stablehlo.multiply %p, %d_p : !scores
  %mean = stablehlo.reduce(%weighted init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %means = stablehlo.broadcast_in_dim %mean, dims = [0] : (tensor<8xf32>) -> !scores
  %centred = stablehlo.subtract %d_p, %means : !scores
  %d_logits = stablehlo.multiply %p, %centred : !scores
  %d_q = stablehlo.dot_general %d_logits, %k, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out, %d_q : !tokens, !tokens
}
