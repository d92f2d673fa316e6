// A forward op that also gives `lse` is part of a training step.
//
// RUN: stablehlo-passes opt %s --cudnn-attention --target cuda:sm_80,cudnn=9.12,deterministic --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-NOT: custom_call

// Heads over 128 have no gradient here.
!q = tensor<1x8x2x256xbf16>
!rows = tensor<1x2x8xf32>
func.func @wide_heads(%q: !q, %k: !q, %v: !q) -> (!q, !rows) {
  // expected-remark @below {{limit on sm_80 is 128 with a gradient}}
  %out, %lse = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v {
    composite_attributes = {scale = 0.25}, decomposition = @unused, version = 2 : i32
  } : (!q, !q, !q) -> (!q, !rows)
  return %out, %lse : !q, !rows
}
func.func private @unused(!q, !q, !q) -> (!q, !rows)

// -----

// A soft cap needs a newer GPU and a newer cuDNN.
!q = tensor<1x8x2x16xbf16>
func.func @cap(%q: !q, %k: !q, %v: !q) -> !q {
  // expected-remark @below {{soft-capped, which needs sm_90 or later}}
  // expected-remark @below {{soft-capped, which needs cuDNN 9.13 or later}}
  %out = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v {
    composite_attributes = {cap = 30.0, scale = 0.25}, decomposition = @unused, version = 2 : i32
  } : (!q, !q, !q) -> !q
  return %out : !q
}
func.func private @unused(!q, !q, !q) -> !q

// -----

// Determinism is asked for, and there is a bias.
!q = tensor<1x8x2x16xbf16>
!rows = tensor<1x2x8xf32>
!bias = tensor<1x2x8x8xf32>
func.func @bias(%q: !q, %k: !q, %v: !q, %bias: !bias) -> (!q, !rows) {
  // expected-remark @below {{no deterministic gradient beside a bias, a mask or dropout before sm_90}}
  %out, %lse = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v, %bias {
    composite_attributes = {optional_operands = ["bias"], scale = 0.25}, decomposition = @unused, version = 2 : i32
  } : (!q, !q, !q, !bias) -> (!q, !rows)
  return %out, %lse : !q, !rows
}
func.func private @unused(!q, !q, !q, !bias) -> (!q, !rows)
