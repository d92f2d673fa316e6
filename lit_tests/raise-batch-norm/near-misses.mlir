// RUN: stablehlo-passes opt %s --raise-batch-norm --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-NOT: batch_norm

// The variance is divided by n - 1.
!data = tensor<6x4xf32>
!vector = tensor<4xf32>
func.func @unbiased(%x: !data) -> !data {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %n = stablehlo.constant dense<6.0> : !vector
  %sum = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
  %mean = stablehlo.divide %sum, %n : !vector
  %means = stablehlo.broadcast_in_dim %mean, dims = [1] : (!vector) -> !data
  %centred = stablehlo.subtract %x, %means : !data
  %squares = stablehlo.multiply %centred, %centred : !data
  %square_sum = stablehlo.reduce(%squares init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
  %variance = stablehlo.divide %square_sum, %n : !vector
  %correction = stablehlo.constant dense<1.2> : !vector
  %unbiased = stablehlo.multiply %variance, %correction : !vector
  // expected-remark @below {{it does not normalize with the biased variance}}
  %inverse = stablehlo.rsqrt %unbiased : !vector
  %inverses = stablehlo.broadcast_in_dim %inverse, dims = [1] : (!vector) -> !data
  %y = stablehlo.multiply %centred, %inverses : !data
  return %y : !data
}

// -----

// The mean is not subtracted from the result.
!data = tensor<6x4xf32>
!vector = tensor<4xf32>
func.func @not_centred(%x: !data) -> !data {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %n = stablehlo.constant dense<6.0> : !vector
  %sum = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
  %mean = stablehlo.divide %sum, %n : !vector
  %means = stablehlo.broadcast_in_dim %mean, dims = [1] : (!vector) -> !data
  %centred = stablehlo.subtract %x, %means : !data
  %squares = stablehlo.multiply %centred, %centred : !data
  %square_sum = stablehlo.reduce(%squares init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
  %variance = stablehlo.divide %square_sum, %n : !vector
  // expected-remark @below {{nothing is (x - mean) / sqrt(variance + epsilon)}}
  %inverse = stablehlo.rsqrt %variance : !vector
  %inverses = stablehlo.broadcast_in_dim %inverse, dims = [1] : (!vector) -> !data
  %y = stablehlo.multiply %x, %inverses : !data
  return %y : !data
}

// -----

// The centred values are returned too, so they would be computed twice.
!data = tensor<6x4xf32>
!vector = tensor<4xf32>
func.func @centred_returned(%x: !data) -> (!data, !data) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %n = stablehlo.constant dense<6.0> : !vector
  %sum = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
  %mean = stablehlo.divide %sum, %n : !vector
  %means = stablehlo.broadcast_in_dim %mean, dims = [1] : (!vector) -> !data
  %centred = stablehlo.subtract %x, %means : !data
  %squares = stablehlo.multiply %centred, %centred : !data
  %square_sum = stablehlo.reduce(%squares init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
  %variance = stablehlo.divide %square_sum, %n : !vector
  // expected-remark @below {{its intermediate values are used by something that is not its gradient}}
  %inverse = stablehlo.rsqrt %variance : !vector
  %inverses = stablehlo.broadcast_in_dim %inverse, dims = [1] : (!vector) -> !data
  %y = stablehlo.multiply %centred, %inverses : !data
  return %y, %centred : !data, !data
}

// -----

// The same with given statistics.
!data = tensor<6x4xf32>
!vector = tensor<4xf32>
func.func @given_statistics(%x: !data, %mean: !vector, %variance: !vector) -> (!data, !data) {
  %means = stablehlo.broadcast_in_dim %mean, dims = [1] : (!vector) -> !data
  %centred = stablehlo.subtract %x, %means : !data
  // expected-remark @below {{its statistics are given, and a gradient or something else uses its intermediates}}
  %inverse = stablehlo.rsqrt %variance : !vector
  %inverses = stablehlo.broadcast_in_dim %inverse, dims = [1] : (!vector) -> !data
  %y = stablehlo.multiply %centred, %inverses : !data
  return %y, %centred : !data, !data
}

// -----

// The mean is logged before the result exists, and the log can't be moved.
!data = tensor<6x4xf32>
!vector = tensor<4xf32>
func.func @logged_mean(%x: !data) -> !data {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %n = stablehlo.constant dense<6.0> : !vector
  %sum = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
  %mean = stablehlo.divide %sum, %n : !vector
  %means = stablehlo.broadcast_in_dim %mean, dims = [1] : (!vector) -> !data
  %centred = stablehlo.subtract %x, %means : !data
  %squares = stablehlo.multiply %centred, %centred : !data
  %square_sum = stablehlo.reduce(%squares init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
  %variance = stablehlo.divide %square_sum, %n : !vector
  stablehlo.custom_call @log(%mean) {has_side_effect = true} : (!vector) -> ()
  // expected-remark @below {{needs its statistics first}}
  %inverse = stablehlo.rsqrt %variance : !vector
  %inverses = stablehlo.broadcast_in_dim %inverse, dims = [1] : (!vector) -> !data
  %y = stablehlo.multiply %centred, %inverses : !data
  return %y : !data
}

// -----

// The new op would lose an annotation.
!data = tensor<6x4xf32>
!vector = tensor<4xf32>
func.func @annotated(%x: !data) -> !data {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %n = stablehlo.constant dense<6.0> : !vector
  %sum = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
  %mean = stablehlo.divide %sum, %n : !vector
  %means = stablehlo.broadcast_in_dim %mean, dims = [1] : (!vector) -> !data
  %centred = stablehlo.subtract %x, %means : !data
  %squares = stablehlo.multiply %centred, %centred : !data
  %square_sum = stablehlo.reduce(%squares init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
  %variance = stablehlo.divide %square_sum, %n : !vector
  // expected-remark @below {{multiply carries mhlo.frontend_attributes (group)}}
  %inverse = stablehlo.rsqrt %variance : !vector
  %inverses = stablehlo.broadcast_in_dim %inverse, dims = [1] : (!vector) -> !data
  %y = stablehlo.multiply %centred, %inverses {mhlo.frontend_attributes = {group = "1"}} : !data
  return %y : !data
}

// -----

// The batch size is symbolic.
!data = tensor<?x4xf32>
!vector = tensor<4xf32>
func.func @symbolic(%x: !data, %variance: !vector, %shape: tensor<2xi32>) -> !data {
  // expected-remark @below {{is not a plain tensor of a static shape}}
  %inverse = stablehlo.rsqrt %variance : !vector
  %inverses = stablehlo.dynamic_broadcast_in_dim %inverse, %shape, dims = [1] : (!vector, tensor<2xi32>) -> !data
  %y = stablehlo.multiply %x, %inverses : !data
  return %y : !data
}
