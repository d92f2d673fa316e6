// A call stays if anything in it is unknown, since that might change what it computes.
//
// RUN: stablehlo-passes opt %s --expand-cudnn-calls --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-NOT: stablehlo.dot_general

// The call is to the f8 kernel.
!tokens = tensor<1x8x2x16xbf16>
!out = tensor<1x2x8x16xbf16>
func.func @f8(%q: !tokens, %k: !tokens, %v: !tokens) -> !out {
  // expected-remark @below {{fmhaSoftmaxF8 has no expansion}}
  %out, %workspace = stablehlo.custom_call @__cudnn$fmhaSoftmaxF8(%q, %k, %v) {
    backend_config = ""
  } : (!tokens, !tokens, !tokens) -> (!out, tensor<0xui8>)
  return %out : !out
}

// -----

// The configuration is not JSON.
!tokens = tensor<1x8x2x16xbf16>
!out = tensor<1x2x8x16xbf16>
func.func @not_json(%q: !tokens, %k: !tokens, %v: !tokens) -> !out {
  // expected-remark @below {{backend_config can't be read}}
  %out, %workspace = stablehlo.custom_call @__cudnn$fmhaSoftmax(%q, %k, %v) {
    backend_config = "{"
  } : (!tokens, !tokens, !tokens) -> (!out, tensor<0xui8>)
  return %out : !out
}

// -----

// cuDNN draws the dropout mask itself.
!tokens = tensor<1x8x2x16xbf16>
!out = tensor<1x2x8x16xbf16>
func.func @dropout(%q: !tokens, %k: !tokens, %v: !tokens) -> !out {
  // expected-remark @below {{attention with cuDNN's own dropout has no expansion}}
  %out, %workspace = stablehlo.custom_call @__cudnn$fmhaSoftmax(%q, %k, %v) {
    backend_config = "{\"cudnn_fmha_backend_config\": {\"fmha_scale\": 0.5, \"dropout_rate\": 0.1, \"bmm1_dot_dimension_numbers\": {\"rhs_batch_dimensions\": [0, 2]}}}"
  } : (!tokens, !tokens, !tokens) -> (!out, tensor<0xui8>)
  return %out : !out
}

// -----

// The keys are paged, and several sequences share a row.
!tokens = tensor<1x8x2x16xbf16>
!out = tensor<1x2x8x16xbf16>
func.func @paged_and_packed(%q: !tokens, %k: !tokens, %v: !tokens) -> !out {
  // expected-remark @below {{with paged keys}}
  // expected-remark @below {{with packed sequences}}
  %out, %workspace = stablehlo.custom_call @__cudnn$fmhaSoftmax(%q, %k, %v) {
    backend_config = "{\"cudnn_fmha_backend_config\": {\"fmha_scale\": 0.5, \"is_paged_attention\": true, \"max_seg_per_batch\": 2, \"bmm1_dot_dimension_numbers\": {\"rhs_batch_dimensions\": [0, 2]}}}"
  } : (!tokens, !tokens, !tokens) -> (!out, tensor<0xui8>)
  return %out : !out
}

// -----

// The mask and the window are of unknown kinds.
!tokens = tensor<1x8x2x16xbf16>
!out = tensor<1x2x8x16xbf16>
func.func @mask_and_window(%q: !tokens, %k: !tokens, %v: !tokens) -> !out {
  // expected-remark @below {{with the mask ALIBI}}
  // expected-remark @below {{with a window of -1}}
  %out, %workspace = stablehlo.custom_call @__cudnn$fmhaSoftmax(%q, %k, %v) {
    backend_config = "{\"cudnn_fmha_backend_config\": {\"fmha_scale\": 0.5, \"mask_type\": \"ALIBI\", \"sliding_window_length\": -1, \"bmm1_dot_dimension_numbers\": {\"rhs_batch_dimensions\": [0, 2]}}}"
  } : (!tokens, !tokens, !tokens) -> (!out, tensor<0xui8>)
  return %out : !out
}

// -----

// A setting and an attribute are unknown.
!tokens = tensor<1x8x2x16xbf16>
!out = tensor<1x2x8x16xbf16>
func.func @unknown(%q: !tokens, %k: !tokens, %v: !tokens) -> !out {
  // expected-remark @below {{doesn't know 'sinks' in the call's backend_config}}
  // expected-remark @below {{doesn't know the call's attribute has_side_effect}}
  %out, %workspace = stablehlo.custom_call @__cudnn$fmhaSoftmax(%q, %k, %v) {
    backend_config = "{\"cudnn_fmha_backend_config\": {\"fmha_scale\": 0.5, \"sinks\": 4, \"bmm1_dot_dimension_numbers\": {\"rhs_batch_dimensions\": [0, 2]}}}",
    has_side_effect = true
  } : (!tokens, !tokens, !tokens) -> (!out, tensor<0xui8>)
  return %out : !out
}

// -----

// Nothing says whether the heads or the tokens come first.
!tokens = tensor<1x8x2x16xbf16>
!out = tensor<1x2x8x16xbf16>
func.func @no_order(%q: !tokens, %k: !tokens, %v: !tokens) -> !out {
  // expected-remark @below {{give no known order of the axes}}
  %out, %workspace = stablehlo.custom_call @__cudnn$fmhaSoftmax(%q, %k, %v) {
    backend_config = "{\"cudnn_fmha_backend_config\": {\"fmha_scale\": 0.5}}"
  } : (!tokens, !tokens, !tokens) -> (!out, tensor<0xui8>)
  return %out : !out
}

// -----

// The kernel takes no f32.
!tokens = tensor<1x8x2x16xf32>
!out = tensor<1x2x8x16xf32>
func.func @f32(%q: !tokens, %k: !tokens, %v: !tokens) -> !out {
  // expected-remark @below {{the call's operands are not those of cuDNN attention}}
  %out, %workspace = stablehlo.custom_call @__cudnn$fmhaSoftmax(%q, %k, %v) {
    backend_config = "{\"cudnn_fmha_backend_config\": {\"fmha_scale\": 0.5, \"bmm1_dot_dimension_numbers\": {\"rhs_batch_dimensions\": [0, 2]}}}"
  } : (!tokens, !tokens, !tokens) -> (!out, tensor<0xui8>)
  return %out : !out
}

// -----

// The kernel gives the heads first.
!tokens = tensor<1x8x2x16xbf16>
!out = tensor<1x8x2x16xbf16>
func.func @tokens_first(%q: !tokens, %k: !tokens, %v: !tokens) -> !out {
  // expected-remark @below {{the call's results are not those of cuDNN attention}}
  %out, %workspace = stablehlo.custom_call @__cudnn$fmhaSoftmax(%q, %k, %v) {
    backend_config = "{\"cudnn_fmha_backend_config\": {\"fmha_scale\": 0.5, \"bmm1_dot_dimension_numbers\": {\"rhs_batch_dimensions\": [0, 2]}}}"
  } : (!tokens, !tokens, !tokens) -> (!out, tensor<0xui8>)
  return %out : !out
}

// -----

// The call has an annotation.
!tokens = tensor<1x8x2x16xbf16>
!out = tensor<1x2x8x16xbf16>
func.func @annotated(%q: !tokens, %k: !tokens, %v: !tokens) -> !out {
  // expected-remark @below {{custom_call carries mhlo.frontend_attributes (group)}}
  %out, %workspace = stablehlo.custom_call @__cudnn$fmhaSoftmax(%q, %k, %v) {
    backend_config = "{\"cudnn_fmha_backend_config\": {\"fmha_scale\": 0.5, \"bmm1_dot_dimension_numbers\": {\"rhs_batch_dimensions\": [0, 2]}}}",
    mhlo.frontend_attributes = {group = "1"}
  } : (!tokens, !tokens, !tokens) -> (!out, tensor<0xui8>)
  return %out : !out
}

// -----

// There are more values than keys.
!tokens = tensor<1x8x2x16xbf16>
!longer = tensor<1x12x2x16xbf16>
!out = tensor<1x2x8x16xbf16>
func.func @more_values(%q: !tokens, %k: !tokens, %v: !longer) -> !out {
  // expected-remark @below {{the call's operands are not those of cuDNN attention}}
  %out, %workspace = stablehlo.custom_call @__cudnn$fmhaSoftmax(%q, %k, %v) {
    backend_config = "{\"cudnn_fmha_backend_config\": {\"fmha_scale\": 0.5, \"bmm1_dot_dimension_numbers\": {\"rhs_batch_dimensions\": [0, 2]}}}"
  } : (!tokens, !tokens, !longer) -> (!out, tensor<0xui8>)
  return %out : !out
}

// -----

// The batch size is symbolic.
!tokens = tensor<?x8x2x16xbf16>
!out = tensor<?x2x8x16xbf16>
func.func @symbolic(%q: !tokens, %k: !tokens, %v: !tokens) -> !out {
  // expected-remark @below {{is not a plain tensor of a static shape}}
  %out, %workspace = stablehlo.custom_call @__cudnn$fmhaSoftmax(%q, %k, %v) {
    backend_config = "{\"cudnn_fmha_backend_config\": {\"fmha_scale\": 0.5, \"bmm1_dot_dimension_numbers\": {\"rhs_batch_dimensions\": [0, 2]}}}"
  } : (!tokens, !tokens, !tokens) -> (!out, tensor<0xui8>)
  return %out : !out
}
