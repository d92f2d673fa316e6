// A forward op that also gives `lse` is part of a training step.
//
// RUN: stablehlo-passes opt %s --cudnn-attention --target cuda --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-NOT: custom_call

// The heads are too large for any GPU.
!q = tensor<1x8x2x264xbf16>
func.func @wide_heads(%q: !q, %k: !q, %v: !q) -> !q {
  // expected-remark @below {{the head size is 264, and cuDNN's limit on sm_90 is 256}}
  %out = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v {
    composite_attributes = {scale = 0.25}, decomposition = @unused, version = 2 : i32
  } : (!q, !q, !q) -> !q
  return %out : !q
}
func.func private @unused(!q, !q, !q) -> !q

// -----

// Training with heads over 128 depends on the GPU, which `cuda` does not name.
!q = tensor<1x8x2x256xbf16>
!rows = tensor<1x2x8xf32>
func.func @unnamed_gpu(%q: !q, %k: !q, %v: !q) -> (!q, !rows) {
  // expected-remark @below {{sm_90 is only assumed}}
  %out, %lse = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v {
    composite_attributes = {scale = 0.25}, decomposition = @unused, version = 2 : i32
  } : (!q, !q, !q) -> (!q, !rows)
  return %out, %lse : !q, !rows
}
func.func private @unused(!q, !q, !q) -> (!q, !rows)

// -----

// The operands are f64.
!q = tensor<1x8x2x16xf64>
func.func @f64(%q: !q, %k: !q, %v: !q) -> !q {
  // expected-remark @below {{needs bf16, f16 or f32, not f64}}
  %out = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v {
    composite_attributes = {scale = 0.25}, decomposition = @unused, version = 2 : i32
  } : (!q, !q, !q) -> !q
  return %out : !q
}
func.func private @unused(!q, !q, !q) -> !q

// -----

// There is one key.
!q = tensor<1x8x2x16xbf16>
!k = tensor<1x1x2x16xbf16>
func.func @one_key(%q: !q, %k: !k, %v: !k) -> !q {
  // expected-remark @below {{needs two keys or more}}
  %out = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v {
    composite_attributes = {scale = 0.25}, decomposition = @unused, version = 2 : i32
  } : (!q, !k, !k) -> !q
  return %out : !q
}
func.func private @unused(!q, !k, !k) -> !q

// -----

// The batch is larger than a CUDA grid.
!q = tensor<65536x8x2x16xbf16>
func.func @large_batch(%q: !q, %k: !q, %v: !q) -> !q {
  // expected-remark @below {{takes at most 65535 sequences}}
  %out = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v {
    composite_attributes = {scale = 0.25}, decomposition = @unused, version = 2 : i32
  } : (!q, !q, !q) -> !q
  return %out : !q
}
func.func private @unused(!q, !q, !q) -> !q

// -----

// The bias has 2^32 elements.
!q = tensor<1x65536x1x16xbf16>
!bias = tensor<1x1x65536x65536xf32>
func.func @large_bias(%q: !q, %k: !q, %v: !q, %bias: !bias) -> !q {
  // expected-remark @below {{the bias would have over 2^31 elements}}
  %out = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v, %bias {
    composite_attributes = {optional_operands = ["bias"], scale = 0.25}, decomposition = @unused, version = 2 : i32
  } : (!q, !q, !q, !bias) -> !q
  return %out : !q
}
func.func private @unused(!q, !q, !q, !bias) -> !q

// -----

// A soft cap is trained: the forward op gives its log-sum-exp.
!q = tensor<1x8x2x16xbf16>
!rows = tensor<1x2x8xf32>
!sink = tensor<1x2x8xf32>
func.func @cap_and_sink(%q: !q, %k: !q, %v: !q, %sink: !sink) -> (!q, !rows) {
  // expected-remark @below {{soft-capped, and XLA reads freed memory when it compiles cuDNN's gradient}}
  %out, %lse = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v, %sink {
    composite_attributes = {optional_operands = ["sink"], cap = 30.0, scale = 0.25}, decomposition = @unused, version = 2 : i32
  } : (!q, !q, !q, !sink) -> (!q, !rows)
  return %out, %lse : !q, !rows
}
func.func private @unused(!q, !q, !q, !sink) -> (!q, !rows)

// -----

// The backward op of a soft cap stays too.
!q = tensor<1x8x2x16xbf16>
!rows = tensor<1x2x8xf32>
!bias = tensor<1x2x8x8xf32>
func.func @cap_and_learned_bias(%q: !q, %k: !q, %v: !q, %bias: !bias, %out: !q, %lse: !rows, %d_out: !q) -> (!q, !q, !q, !bias) {
  // expected-remark @below {{only inference is fused}}
  %d_q, %d_k, %d_v, %d_bias = stablehlo.composite "stablehlo_passes.attention_backward" %q, %k, %v, %bias, %out, %lse, %d_out {
    composite_attributes = {optional_operands = ["bias"], cap = 30.0, scale = 0.25}, decomposition = @unused, version = 2 : i32
  } : (!q, !q, !q, !bias, !q, !rows, !q) -> (!q, !q, !q, !bias)
  return %d_q, %d_k, %d_v, %d_bias : !q, !q, !q, !bias
}
func.func private @unused(!q, !q, !q, !bias, !q, !rows, !q) -> (!q, !q, !q, !bias)

// -----

// The call would lose an annotation.
!q = tensor<1x8x2x16xbf16>
func.func @annotated(%q: !q, %k: !q, %v: !q) -> !q {
  // expected-remark @below {{composite carries mhlo.frontend_attributes (group)}}
  %out = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v {
    composite_attributes = {scale = 0.25}, decomposition = @unused, version = 2 : i32,
    mhlo.frontend_attributes = {group = "1"}
  } : (!q, !q, !q) -> !q
  return %out : !q
}
func.func private @unused(!q, !q, !q) -> !q

// -----

// The op lacks its scale.
!q = tensor<1x8x2x16xbf16>
func.func @no_scale(%q: !q, %k: !q, %v: !q) -> !q {
  // expected-remark @below {{this stablehlo_passes.attention is malformed}}
  %out = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v {
    composite_attributes = {causal = true}, decomposition = @unused, version = 2 : i32
  } : (!q, !q, !q) -> !q
  return %out : !q
}
func.func private @unused(!q, !q, !q) -> !q

// -----

// The op is newer than this release.
!q = tensor<1x8x2x16xbf16>
func.func @later_version(%q: !q, %k: !q, %v: !q) -> !q {
  // expected-remark @below {{version 4 of stablehlo_passes.attention is from a later release}}
  %out = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v {
    composite_attributes = {scale = 0.25}, decomposition = @unused, version = 4 : i32
  } : (!q, !q, !q) -> !q
  return %out : !q
}
func.func private @unused(!q, !q, !q) -> !q

// -----

// The op is sharded, but outside the `sdy.manual_computation` that raise-attention would put it in.
!q = tensor<2x8x2x16xbf16>
module attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["data"=2]>
  func.func @main(%q: !q {sdy.sharding = #sdy.sharding<@mesh, [{"data"}, {}, {}, {}]>}, %k: !q, %v: !q) -> !q {
    // expected-remark @below {{XLA would gather the shards}}
    %out = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v {
      composite_attributes = {scale = 0.25}, decomposition = @unused, version = 2 : i32
    } : (!q, !q, !q) -> !q
    return %out : !q
  }
  func.func private @unused(%q: !q, %k: !q, %v: !q) -> !q {
    return %q : !q
  }
}

// -----

// The batch size is symbolic.
!q = tensor<?x8x2x16xbf16>
func.func @symbolic(%q: !q, %k: !q, %v: !q) -> !q {
  // expected-remark @below {{is not a plain tensor of a static shape}}
  %out = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v {
    composite_attributes = {scale = 0.25}, decomposition = @unused, version = 2 : i32
  } : (!q, !q, !q) -> !q
  return %out : !q
}
func.func private @unused(!q, !q, !q) -> !q
