// RUN: stablehlo-passes opt %s --cudnn-attention --target cuda:sm_100,cudnn=9.12,deterministic --verify-diagnostics | FileCheck %s

// CHECK-NOT: custom_call

// A newer cuDNN would have a deterministic gradient, but still not of the bias.
!q = tensor<1x8x2x16xbf16>
!rows = tensor<1x2x8xf32>
!bias = tensor<1x2x8x8xf32>
func.func @main(%q: !q, %k: !q, %v: !q, %bias: !bias, %out: !q, %lse: !rows, %d_out: !q) -> (!q, !q, !q, !bias) {
  // expected-remark @below {{no deterministic gradient on sm_100 before 9.18.1}}
  // expected-remark @below {{no deterministic gradient of a bias on sm_100}}
  %d_q, %d_k, %d_v, %d_bias = stablehlo.composite "stablehlo_passes.attention_backward" %q, %k, %v, %bias, %out, %lse, %d_out {
    composite_attributes = {optional_operands = ["bias"], scale = 0.25}, decomposition = @unused, version = 2 : i32
  } : (!q, !q, !q, !bias, !q, !rows, !q) -> (!q, !q, !q, !bias)
  return %d_q, %d_k, %d_v, %d_bias : !q, !q, !q, !bias
}
func.func private @unused(!q, !q, !q, !bias, !q, !rows, !q) -> (!q, !q, !q, !bias)
