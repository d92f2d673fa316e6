// RUN: stablehlo-passes opt %s --cudnn-attention --target cuda:sm_120,cudnn=9.12,deterministic --verify-diagnostics | FileCheck %s

// CHECK-NOT: custom_call

// This GPU needs a newer cuDNN, and no version trains deterministically on it.
!q = tensor<1x8x2x16xbf16>
!rows = tensor<1x2x8xf32>
func.func @main(%q: !q, %k: !q, %v: !q) -> (!q, !rows) {
  // expected-remark @below {{attention on sm_120 needs cuDNN 9.18.1 or later}}
  // expected-remark @below {{no deterministic gradient on sm_120}}
  %out, %lse = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v {
    composite_attributes = {scale = 0.25}, decomposition = @unused, version = 2 : i32
  } : (!q, !q, !q) -> (!q, !rows)
  return %out, %lse : !q, !rows
}
func.func private @unused(!q, !q, !q) -> (!q, !rows)
