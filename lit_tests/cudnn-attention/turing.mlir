// RUN: stablehlo-passes opt %s --cudnn-attention --target cuda:sm_75,cudnn=9.10.1 --verify-diagnostics | FileCheck %s

// CHECK-NOT: custom_call

// The GPU is too old, and this cuDNN is faulty. One remark says both.
!q = tensor<1x8x2x16xbf16>
func.func @main(%q: !q, %k: !q, %v: !q) -> !q {
  // expected-remark @below {{needs sm_80 or later, not sm_75}}
  // expected-remark @below {{cuDNN 9.10.1 has known faults: install 9.10.2}}
  %out = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v {
    composite_attributes = {scale = 0.25}, decomposition = @unused, version = 2 : i32
  } : (!q, !q, !q) -> !q
  return %out : !q
}
func.func private @unused(!q, !q, !q) -> !q
