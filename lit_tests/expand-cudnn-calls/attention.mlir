// RUN: stablehlo-passes opt %s --expand-cudnn-calls --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func.func @main
// CHECK-NOT: custom_call
// CHECK: stablehlo.constant dense<5.000000e-01>
// CHECK: stablehlo.compare {{ *}}GE
// CHECK: stablehlo.exponential
// CHECK-NOT: custom_call
// CHECK: return
!tokens = tensor<1x8x2x16xbf16>
func.func @main(%q: !tokens, %k: !tokens, %v: !tokens) -> tensor<1x2x8x16xbf16> {
  %out, %workspace = stablehlo.custom_call @__cudnn$fmhaSoftmax(%q, %k, %v) {
    backend_config = "{\"cudnn_fmha_backend_config\": {\"fmha_scale\": 0.5, \"mask_type\": \"CAUSAL\", \"bmm1_dot_dimension_numbers\": {\"rhs_batch_dimensions\": [0, 2]}}}"
  } : (!tokens, !tokens, !tokens) -> (tensor<1x2x8x16xbf16>, tensor<0xui8>)
  return %out : tensor<1x2x8x16xbf16>
}
