// RUN: env NVIDIA_TF32_OVERRIDE=0 stablehlo-passes opt %s --cudnn-attention --target cuda:sm_90 --verify-diagnostics | FileCheck %s

// CHECK-NOT: custom_call

// The environment asks for all of f32's digits, and the kernel works in f16.
!q = tensor<1x8x2x16xf32>
func.func @main(%q: !q, %k: !q, %v: !q) -> !q {
  // expected-remark @below {{NVIDIA_TF32_OVERRIDE=0 asks for full precision}}
  %out = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v {
    composite_attributes = {scale = 0.25}, decomposition = @unused, version = 2 : i32
  } : (!q, !q, !q) -> !q
  return %out : !q
}
func.func private @unused(!q, !q, !q) -> !q
