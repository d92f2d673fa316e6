// RUN: stablehlo-passes opt %s --raise-batch-norm --split-input-file --verify-diagnostics | FileCheck %s
// RUN: stablehlo-passes check %s --raise-batch-norm --split-input-file

// Under `jax.jit` the op takes the whole batch, and XLA partitions its decomposition.
// CHECK-LABEL: func.func @whole_batch
// CHECK: "stablehlo_passes.batch_norm_training" {{.*}} : (tensor<6x4xf32>,
!data = tensor<6x4xf32>
!vector = tensor<4xf32>
module attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["data"=2]>
  func.func @whole_batch(%x: !data {sdy.sharding = #sdy.sharding<@mesh, [{"data"}, {}]>}) -> !data {
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %n = stablehlo.constant dense<6.0> : !vector
    %sum = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
    %mean = stablehlo.divide %sum, %n : !vector
    %means = stablehlo.broadcast_in_dim %mean, dims = [1] : (!vector) -> !data
    %centred = stablehlo.subtract %x, %means : !data
    %squares = stablehlo.multiply %centred, %centred : !data
    %square_sum = stablehlo.reduce(%squares init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
    %variance = stablehlo.divide %square_sum, %n : !vector
    %inverse = stablehlo.rsqrt %variance : !vector
    %inverses = stablehlo.broadcast_in_dim %inverse, dims = [1] : (!vector) -> !data
    %y = stablehlo.multiply %centred, %inverses : !data
    return %y : !data
  }
}

// -----

// In a `shard_map` each device normalizes its own half.
// CHECK-LABEL: func.func @own_half
// CHECK: sdy.manual_computation
// CHECK: "stablehlo_passes.batch_norm_training" {{.*}} : (tensor<6x4xf32>,
// CHECK-NEXT: sdy.return
!data = tensor<6x4xf32>
!vector = tensor<4xf32>
!all = tensor<12x4xf32>
module attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["data"=2]>
  func.func @own_half(%xs: !all) -> !all {
    %ys = sdy.manual_computation(%xs) in_shardings=[<@mesh, [{"data"}, {}]>] out_shardings=[<@mesh, [{"data"}, {}]>]
        manual_axes={"data"} (%x: !data) {
      %zero = stablehlo.constant dense<0.0> : tensor<f32>
      %n = stablehlo.constant dense<6.0> : !vector
      %sum = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
      %mean = stablehlo.divide %sum, %n : !vector
      %means = stablehlo.broadcast_in_dim %mean, dims = [1] : (!vector) -> !data
      %centred = stablehlo.subtract %x, %means : !data
      %squares = stablehlo.multiply %centred, %centred : !data
      %square_sum = stablehlo.reduce(%squares init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
      %variance = stablehlo.divide %square_sum, %n : !vector
      %inverse = stablehlo.rsqrt %variance : !vector
      %inverses = stablehlo.broadcast_in_dim %inverse, dims = [1] : (!vector) -> !data
      %y = stablehlo.multiply %centred, %inverses : !data
      sdy.return %y : !data
    } : (!all) -> !all
    return %ys : !all
  }
}

// -----

// The devices add up their variances, as with Flax's `axis_name`. No one op does that.
// CHECK-LABEL: func.func @synchronized
// CHECK-NOT: batch_norm
!data = tensor<6x4xf32>
!vector = tensor<4xf32>
!all = tensor<12x4xf32>
module attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["data"=2]>
  func.func @synchronized(%xs: !all) -> !all {
    %ys = sdy.manual_computation(%xs) in_shardings=[<@mesh, [{"data"}, {}]>] out_shardings=[<@mesh, [{"data"}, {}]>]
        manual_axes={"data"} (%x: !data) {
      %zero = stablehlo.constant dense<0.0> : tensor<f32>
      %n = stablehlo.constant dense<6.0> : !vector
      %sum = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
      %mean = stablehlo.divide %sum, %n : !vector
      %means = stablehlo.broadcast_in_dim %mean, dims = [1] : (!vector) -> !data
      %centred = stablehlo.subtract %x, %means : !data
      %squares = stablehlo.multiply %centred, %centred : !data
      %square_sum = stablehlo.reduce(%squares init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
      %variance = stablehlo.divide %square_sum, %n : !vector
      %of_all = "stablehlo.all_reduce"(%variance) ({
      ^bb0(%a: tensor<f32>, %b: tensor<f32>):
        %both = stablehlo.add %a, %b : tensor<f32>
        stablehlo.return %both : tensor<f32>
      }) {
        channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>,
        replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>, use_global_device_ids
      } : (!vector) -> !vector
      // expected-remark @below {{its statistics span devices}}
      %inverse = stablehlo.rsqrt %of_all : !vector
      %inverses = stablehlo.broadcast_in_dim %inverse, dims = [1] : (!vector) -> !data
      %y = stablehlo.multiply %centred, %inverses : !data
      sdy.return %y : !data
    } : (!all) -> !all
    return %ys : !all
  }
}
