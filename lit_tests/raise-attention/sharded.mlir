// RUN: stablehlo-passes opt %s --raise-attention --verify-diagnostics | FileCheck %s
// RUN: stablehlo-passes check %s --raise-attention

// XLA can't partition a kernel, so each device gets the two ops on its own half of the batch.
// CHECK-LABEL: func.func @main
// CHECK: sdy.manual_computation{{.*}}manual_axes={"data"}
// CHECK: "stablehlo_passes.attention" {{.*}} : (tensor<2x8x1x16xf32>,
// CHECK: sdy.manual_computation{{.*}}manual_axes={"data"}
// CHECK: "stablehlo_passes.attention_backward" {{.*}} : (tensor<2x8x1x16xf32>,
!tokens = tensor<4x8x16xf32>
!scores = tensor<4x8x8xf32>
#by_batch = #sdy.sharding<@mesh, [{"data"}, {}, {}]>
module attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["data"=2]>
  func.func @main(%q: !tokens {sdy.sharding = #by_batch}, %k: !tokens, %v: !tokens, %d_out: !tokens) -> (!tokens, !tokens) {
    %scores = stablehlo.dot_general %q, %k, batching_dims = [0] x [0], contracting_dims = [2] x [2] : (!tokens, !tokens) -> !scores
    %lowest = stablehlo.constant dense<0xFF800000> : tensor<f32>
    %max = stablehlo.reduce(%scores init: %lowest) applies stablehlo.maximum across dimensions = [2] : (!scores, tensor<f32>) -> tensor<4x8xf32>
    %maxes = stablehlo.broadcast_in_dim %max, dims = [0, 1] : (tensor<4x8xf32>) -> !scores
    %shifted = stablehlo.subtract %scores, %maxes : !scores
    %e = stablehlo.exponential %shifted : !scores
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [2] : (!scores, tensor<f32>) -> tensor<4x8xf32>
    %sums = stablehlo.broadcast_in_dim %sum, dims = [0, 1] : (tensor<4x8xf32>) -> !scores
    %p = stablehlo.divide %e, %sums : !scores
    %out = stablehlo.dot_general %p, %v, batching_dims = [0] x [0], contracting_dims = [2] x [1] : (!scores, !tokens) -> !tokens

    %d_p = stablehlo.dot_general %d_out, %v, batching_dims = [0] x [0], contracting_dims = [2] x [2] : (!tokens, !tokens) -> !scores
    %weighted = stablehlo.multiply %p, %d_p : !scores
    %mean = stablehlo.reduce(%weighted init: %zero) applies stablehlo.add across dimensions = [2] : (!scores, tensor<f32>) -> tensor<4x8xf32>
    %means = stablehlo.broadcast_in_dim %mean, dims = [0, 1] : (tensor<4x8xf32>) -> !scores
    %centred = stablehlo.subtract %d_p, %means : !scores
    %d_scores = stablehlo.multiply %p, %centred : !scores
    %d_q = stablehlo.dot_general %d_scores, %k, batching_dims = [0] x [0], contracting_dims = [2] x [1] : (!scores, !tokens) -> !tokens
    return %out, %d_q : !tokens, !tokens
  }
}
