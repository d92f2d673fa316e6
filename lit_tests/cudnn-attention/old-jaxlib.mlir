// UNSUPPORTED: score-mod
// RUN: stablehlo-passes opt %s --cudnn-attention --target cuda:sm_90,cudnn=9.13 --verify-diagnostics | FileCheck %s

// CHECK-NOT: custom_call

// This jaxlib can't pass a function of the scores to cuDNN.
!q = tensor<1x8x2x16xbf16>
func.func @main(%q: !q, %k: !q, %v: !q) -> !q {
  // expected-remark @below {{soft-capped, which needs jaxlib 0.11.2 or later}}
  %out = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v {
    composite_attributes = {cap = 30.0, scale = 0.25}, decomposition = @unused, version = 2 : i32
  } : (!q, !q, !q) -> !q
  return %out : !q
}
func.func private @unused(!q, !q, !q) -> !q
