// A score_mod is a function that the kernel applies to the scores.
//
// RUN: stablehlo-passes opt %s --expand-cudnn-calls --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-NOT: stablehlo.dot_general

// The call passes it an operand.
!tokens = tensor<1x8x2x16xbf16>
!out = tensor<1x2x8x16xbf16>
!scores = tensor<1x2x8x8xf32>
func.func @own_operand(%q: !tokens, %k: !tokens, %v: !tokens, %slope: !scores) -> !out {
  // expected-remark @below {{a score_mod with operands of its own}}
  %out, %workspace = stablehlo.custom_call @__cudnn$fmhaSoftmax(%q, %k, %v, %slope) {
    backend_config = "{\"cudnn_fmha_backend_config\": {\"fmha_scale\": 0.5, \"bmm1_dot_dimension_numbers\": {\"rhs_batch_dimensions\": [0, 2]}}}",
    called_computations = [@add_slope]
  } : (!tokens, !tokens, !tokens, !scores) -> (!out, tensor<0xui8>)
  return %out : !out
}
func.func private @add_slope(%scores: !scores, %slope: !scores) -> !scores {
  %sum = stablehlo.add %scores, %slope : !scores
  return %sum : !scores
}

// -----

// It takes an operand that the call does not pass.
!tokens = tensor<1x8x2x16xbf16>
!out = tensor<1x2x8x16xbf16>
!scores = tensor<1x2x8x8xf32>
func.func @missing_operand(%q: !tokens, %k: !tokens, %v: !tokens) -> !out {
  // expected-remark @below {{score_mod is not a function of the scores alone}}
  %out, %workspace = stablehlo.custom_call @__cudnn$fmhaSoftmax(%q, %k, %v) {
    backend_config = "{\"cudnn_fmha_backend_config\": {\"fmha_scale\": 0.5, \"bmm1_dot_dimension_numbers\": {\"rhs_batch_dimensions\": [0, 2]}}}",
    called_computations = [@add_slope]
  } : (!tokens, !tokens, !tokens) -> (!out, tensor<0xui8>)
  return %out : !out
}
func.func private @add_slope(%scores: !scores, %slope: !scores) -> !scores {
  %sum = stablehlo.add %scores, %slope : !scores
  return %sum : !scores
}

// -----

// It is only declared.
!tokens = tensor<1x8x2x16xbf16>
!out = tensor<1x2x8x16xbf16>
!scores = tensor<1x2x8x8xf32>
func.func @declared(%q: !tokens, %k: !tokens, %v: !tokens) -> !out {
  // expected-remark @below {{score_mod is not one function with a body}}
  %out, %workspace = stablehlo.custom_call @__cudnn$fmhaSoftmax(%q, %k, %v) {
    backend_config = "{\"cudnn_fmha_backend_config\": {\"fmha_scale\": 0.5, \"bmm1_dot_dimension_numbers\": {\"rhs_batch_dimensions\": [0, 2]}}}",
    called_computations = [@elsewhere]
  } : (!tokens, !tokens, !tokens) -> (!out, tensor<0xui8>)
  return %out : !out
}
func.func private @elsewhere(!scores) -> !scores

// -----

// A backward call finds the forward function through its log-sum-exp, which here is an argument.
!tokens = tensor<1x8x2x16xbf16>
!out = tensor<1x2x8x16xbf16>
!rows = tensor<1x2x8xf32>
!scores = tensor<1x2x8x8xf32>
func.func @no_forward_call(%q: !tokens, %k: !tokens, %v: !tokens, %lse: !rows, %d_out: !tokens, %out: !tokens) -> !out {
  // expected-remark @below {{its forward call is not found}}
  %gradients:4 = stablehlo.custom_call @__cudnn$fmhaSoftmaxBackward(%q, %k, %v, %lse, %d_out, %out) {
    backend_config = "{\"cudnn_fmha_backend_config\": {\"fmha_scale\": 0.5, \"bmm1_grad_gemm1_dot_dimension_numbers\": {\"rhs_batch_dimensions\": [0, 2]}}}",
    called_computations = [@backward]
  } : (!tokens, !tokens, !tokens, !rows, !tokens, !tokens) -> (!out, !out, !out, tensor<0xui8>)
  return %gradients#0 : !out
}
func.func private @backward(%d_logits: !scores, %scores: !scores) -> !scores {
  return %d_logits : !scores
}

// -----

// So a forward call must stay as long as its backward call does.
!tokens = tensor<1x8x2x16xbf16>
!out = tensor<1x2x8x16xbf16>
!rows = tensor<1x2x8xf32>
!scores = tensor<1x2x8x8xf32>
func.func @backward_call_stays(%q: !tokens, %k: !tokens, %v: !tokens, %d_out: !tokens) -> !out {
  // expected-remark @below {{its backward call stays, and needs this call's score_mod}}
  %heads_first, %lse, %workspace = stablehlo.custom_call @__cudnn$fmhaSoftmax(%q, %k, %v) {
    backend_config = "{\"cudnn_fmha_backend_config\": {\"fmha_scale\": 0.5, \"bmm1_dot_dimension_numbers\": {\"rhs_batch_dimensions\": [0, 2]}}}",
    called_computations = [@forward]
  } : (!tokens, !tokens, !tokens) -> (!out, !rows, tensor<0xui8>)
  %out = stablehlo.transpose %heads_first, dims = [0, 2, 1, 3] : (!out) -> !tokens
  // expected-remark @below {{score_mod is not one function with a body}}
  %gradients:4 = stablehlo.custom_call @__cudnn$fmhaSoftmaxBackward(%q, %k, %v, %lse, %d_out, %out) {
    backend_config = "{\"cudnn_fmha_backend_config\": {\"fmha_scale\": 0.5, \"bmm1_grad_gemm1_dot_dimension_numbers\": {\"rhs_batch_dimensions\": [0, 2]}}}",
    called_computations = [@elsewhere]
  } : (!tokens, !tokens, !tokens, !rows, !tokens, !tokens) -> (!out, !out, !out, tensor<0xui8>)
  return %gradients#0 : !out
}
func.func private @forward(%scores: !scores) -> !scores {
  return %scores : !scores
}
func.func private @elsewhere(!scores, !scores) -> !scores
