// RUN: stablehlo-passes opt %s -p raise-cross-entropy,chunk-cross-entropy --split-input-file | FileCheck %s
// RUN: stablehlo-passes check %s -p raise-cross-entropy,chunk-cross-entropy --split-input-file

!x = tensor<16x4xf32>
!w = tensor<4x6xf32>
!z = tensor<16x6xf32>
!rows = tensor<16xf32>

// Each device loops over its own eight tokens. The two gradients are added after the loop.
// CHECK: sdy.manual_computation
// CHECK: stablehlo.while
// CHECK: stablehlo.exponential {{.*}} : tensor<2x6xf32>
// CHECK: sdy.return
// CHECK: stablehlo.reduce{{.*}} (tensor<2x4x6xf32>, tensor<f32>) -> tensor<4x6xf32>
module attributes {mhlo.num_partitions = 2 : i32} {
sdy.mesh @mesh = <["x"=2]>
func.func @main(%x: !x {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {}]>}, %w: !w) -> (!rows, !w) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %z = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !z
  %exp = stablehlo.exponential %z : !z
  %sum = stablehlo.reduce(%exp init: %zero) applies stablehlo.add across dimensions = [1] : (!z, tensor<f32>) -> !rows
  %loss = stablehlo.log %sum : !rows
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (!rows) -> !z
  %dz = stablehlo.divide %exp, %sums : !z
  %dw = stablehlo.dot_general %x, %dz, contracting_dims = [0] x [0] : (!x, !z) -> !w
  return %loss, %dw : !rows, !w
}
}
