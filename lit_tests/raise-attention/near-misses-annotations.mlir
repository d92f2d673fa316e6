// Annotations that a fused kernel would lose.
//
// RUN: stablehlo-passes opt %s --raise-attention --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-NOT: stablehlo.composite

// The scores are computed under `set_xla_metadata`.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @metadata(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{dot_general carries mhlo.frontend_attributes (group), which is not known to be harmless}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] {mhlo.frontend_attributes = {group = "1"}} : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// The scores are given a layout.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @layout(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{a layout constraint is in the way}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %logits = stablehlo.custom_call @LayoutConstraint(%scores) : (!scores) -> !scores
  %e = stablehlo.exponential %logits : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// The probabilities are offloaded to the host.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @offloaded(%q: !tokens, %k: !tokens, %v: !tokens) -> (!tokens, !scores) {
  // expected-remark @below {{are used by a change of memory kind}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  %on_host = stablehlo.custom_call @annotate_device_placement(%p)
      {mhlo.frontend_attributes = {_xla_buffer_placement = "pinned_host"}} : (!scores) -> !scores
  return %out, %on_host : !tokens, !scores
}

// -----

// An annotation hides that the sum starts from zero, so the remark points to it.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @hidden_zero(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{the cause may be that constant carries mhlo.frontend_attributes (group)}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant {mhlo.frontend_attributes = {group = "1"}} dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// The softmax is in a call that must stay a call: once for its annotation, once for `no_inline`.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @annotated_call(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{a call of @softmax that carries mhlo.frontend_attributes}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %p = call @softmax(%scores) {mhlo.frontend_attributes = {group = "1"}} : (!scores) -> !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}
func.func @plain_call(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{a call of @softmax that can't be inlined}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %p = call @softmax(%scores) : (!scores) -> !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}
func.func private @softmax(%scores: !scores) -> !scores attributes {no_inline} {
  %e = stablehlo.exponential %scores : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  return %p : !scores
}
