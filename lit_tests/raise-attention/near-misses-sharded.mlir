// Shardings under which no device has whole attentions, and shardings that can't be known.
//
// RUN: stablehlo-passes opt %s --raise-attention --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-NOT: stablehlo.composite

// Each device has half of the queries.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
module attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["data"=2]>
  func.func @sequence(%q: !tokens {sdy.sharding = #sdy.sharding<@mesh, [{"data"}, {}]>}, %k: !tokens, %v: !tokens) -> !tokens {
    // expected-remark @below {{the sequence is sharded}}
    %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
    %e = stablehlo.exponential %scores : !scores
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
    %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
    %p = stablehlo.divide %e, %sums : !scores
    %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
    return %out : !tokens
  }
}

// -----

// Each device has half of every query.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
module attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["data"=2]>
  func.func @head_size(%q: !tokens {sdy.sharding = #sdy.sharding<@mesh, [{}, {"data"}]>}, %k: !tokens, %v: !tokens) -> !tokens {
    // expected-remark @below {{the head size is sharded}}
    %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
    %e = stablehlo.exponential %scores : !scores
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
    %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
    %p = stablehlo.divide %e, %sums : !scores
    %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
    return %out : !tokens
  }
}

// -----

// Two devices share three sequences.
!tokens = tensor<3x8x16xf32>
!scores = tensor<3x8x8xf32>
module attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["data"=2]>
  func.func @uneven(%x: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
    %q = sdy.sharding_constraint %x <@mesh, [{"data"}, {}, {}]> : !tokens
    // expected-remark @below {{the mesh's axes don't evenly divide the batch}}
    %scores = stablehlo.dot_general %q, %k, batching_dims = [0] x [0], contracting_dims = [2] x [2] : (!tokens, !tokens) -> !scores
    %e = stablehlo.exponential %scores : !scores
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [2] : (!scores, tensor<f32>) -> tensor<3x8xf32>
    %sums = stablehlo.broadcast_in_dim %sum, dims = [0, 1] : (tensor<3x8xf32>) -> !scores
    %p = stablehlo.divide %e, %sums : !scores
    %out = stablehlo.dot_general %p, %v, batching_dims = [0] x [0], contracting_dims = [2] x [1] : (!scores, !tokens) -> !tokens
    return %out : !tokens
  }
}

// -----

// The shardings are GSPMD's, which are not read.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
module attributes {mhlo.num_partitions = 2 : i32} {
  func.func @gspmd(%x: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
    %q = stablehlo.custom_call @Sharding(%x) {mhlo.sharding = "{devices=[2,1]<=[2]}"} : (!tokens) -> !tokens
    // expected-remark @below {{turn jax_use_shardy_partitioner on}}
    %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
    %e = stablehlo.exponential %scores : !scores
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
    %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
    %p = stablehlo.divide %e, %sums : !scores
    %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
    return %out : !tokens
  }
}

// -----

// One of GSPMD's constraints is on the scores themselves.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
func.func @gspmd_constraint(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
  // expected-remark @below {{a GSPMD sharding constraint is in the way}}
  %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
  %logits = stablehlo.custom_call @Sharding(%scores) {mhlo.sharding = "{replicated}"} : (!scores) -> !scores
  %e = stablehlo.exponential %logits : !scores
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
  return %out : !tokens
}

// -----

// `optimize` marks a module so when an outer `jax.jit` decides its shardings.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
module attributes {stablehlo_passes.shardings_unknown} {
  func.func @under_jit(%q: !tokens, %k: !tokens, %v: !tokens) -> !tokens {
    // expected-remark @below {{optimize the outermost function}}
    %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
    %e = stablehlo.exponential %scores : !scores
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
    %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
    %p = stablehlo.divide %e, %sums : !scores
    %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
    return %out : !tokens
  }
}

// -----

// Shardy rejects a module that has a dynamic shape anywhere.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
module attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["data"=2]>
  func.func @dynamic(%q: !tokens, %k: !tokens, %v: !tokens, %other: tensor<?xf32>) -> (!tokens, tensor<?xf32>) {
    // expected-remark @below {{the module's shardings can't be propagated}}
    %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
    %e = stablehlo.exponential %scores : !scores
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
    %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
    %p = stablehlo.divide %e, %sums : !scores
    %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
    %negated = stablehlo.negate %other : tensor<?xf32>
    return %out, %negated : !tokens, tensor<?xf32>
  }
}

// -----

// An annotation keeps the softmax from being repeated in the gradient's `shard_map`.
!tokens = tensor<8x16xf32>
!scores = tensor<8x8xf32>
!all = tensor<16x16xf32>
module attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["data"=2]>
  func.func @shard_map(%qs: !all, %k_whole: !tokens, %v_whole: !tokens) -> (!all, tensor<16x8xf32>) {
    %outs, %ps = sdy.manual_computation(%qs, %k_whole, %v_whole)
        in_shardings=[<@mesh, [{"data"}, {}]>, <@mesh, [{}, {}]>, <@mesh, [{}, {}]>]
        out_shardings=[<@mesh, [{"data"}, {}]>, <@mesh, [{"data"}, {}]>]
        manual_axes={"data"} (%q: !tokens, %k: !tokens, %v: !tokens) {
      // expected-remark @below {{leave the shard_map, and can't be computed again in its gradient}}
      %scores = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!tokens, !tokens) -> !scores
      %e = stablehlo.exponential %scores : !scores
      %zero = stablehlo.constant dense<0.0> : tensor<f32>
      %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> tensor<8xf32>
      %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (tensor<8xf32>) -> !scores
      %p = stablehlo.divide %e, %sums : !scores
      %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !tokens) -> !tokens
      sdy.return %out, %p : !tokens, !scores
    } {mhlo.frontend_attributes = {group = "1"}} : (!all, !tokens, !tokens) -> (!all, tensor<16x8xf32>)
    return %outs, %ps : !all, tensor<16x8xf32>
  }
}
