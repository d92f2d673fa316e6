// RUN: stablehlo-passes opt %s --raise-batch-norm --split-input-file --verify-diagnostics | FileCheck %s
// RUN: stablehlo-passes check %s --raise-batch-norm --split-input-file

// One op gives all three gradients, from the training op's mean and variance.
// CHECK-LABEL: func.func @training_step
// CHECK-NEXT: %[[NORM:.*]]:3 = stablehlo.composite "stablehlo_passes.batch_norm_training"
// CHECK-NEXT: %[[DX:.*]], %[[DSCALE:.*]], %[[DOFFSET:.*]] = "stablehlo.batch_norm_grad"({{.*}}%[[NORM]]#1, %[[NORM]]#2
// CHECK-NEXT: return %[[NORM]]#0, %[[DX]], %[[DSCALE]], %[[DOFFSET]]
!data = tensor<6x4xf32>
!vector = tensor<4xf32>
func.func @training_step(%x: !data, %scale: !vector, %offset: !vector, %dy: !data) -> (!data, !data, !vector, !vector) {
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
  %normal = stablehlo.multiply %centred, %inverses : !data
  %scales = stablehlo.broadcast_in_dim %scale, dims = [1] : (!vector) -> !data
  %scaled = stablehlo.multiply %normal, %scales : !data
  %offsets = stablehlo.broadcast_in_dim %offset, dims = [1] : (!vector) -> !data
  %y = stablehlo.add %scaled, %offsets : !data

  // dx = (dy - (doffset + normal * dscale) / n) * scale * inverse
  %doffset = stablehlo.reduce(%dy init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
  %weighted = stablehlo.multiply %dy, %normal : !data
  %dscale = stablehlo.reduce(%weighted init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
  %doffsets = stablehlo.broadcast_in_dim %doffset, dims = [1] : (!vector) -> !data
  %dscales = stablehlo.broadcast_in_dim %dscale, dims = [1] : (!vector) -> !data
  %ns = stablehlo.broadcast_in_dim %n, dims = [1] : (!vector) -> !data
  %along = stablehlo.multiply %normal, %dscales : !data
  %total = stablehlo.add %doffsets, %along : !data
  %share = stablehlo.divide %total, %ns : !data
  %rest = stablehlo.subtract %dy, %share : !data
  %factors = stablehlo.multiply %scales, %inverses : !data
  %dx = stablehlo.multiply %rest, %factors : !data
  return %y, %dx, %dscale, %doffset : !data, !data, !vector, !vector
}

// -----

// The scale's gradient is computed before the result is.
// CHECK-LABEL: func.func @gradient_first
// CHECK-NOT: batch_norm
!data = tensor<6x4xf32>
!vector = tensor<4xf32>
func.func @gradient_first(%x: !data, %scale: !vector, %dy: !data) -> (!data, !vector) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %n = stablehlo.constant dense<6.0> : !vector
  %sum = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
  %mean = stablehlo.divide %sum, %n : !vector
  %means = stablehlo.broadcast_in_dim %mean, dims = [1] : (!vector) -> !data
  %centred = stablehlo.subtract %x, %means : !data
  %squares = stablehlo.multiply %centred, %centred : !data
  %square_sum = stablehlo.reduce(%squares init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
  %variance = stablehlo.divide %square_sum, %n : !vector
  // expected-remark @below {{a part of its gradient is needed before its result}}
  %inverse = stablehlo.rsqrt %variance : !vector
  %inverses = stablehlo.broadcast_in_dim %inverse, dims = [1] : (!vector) -> !data
  %normal = stablehlo.multiply %centred, %inverses : !data
  %weighted = stablehlo.multiply %dy, %normal : !data
  %dscale = stablehlo.reduce(%weighted init: %zero) applies stablehlo.add across dimensions = [0] : (!data, tensor<f32>) -> !vector
  %scales = stablehlo.broadcast_in_dim %scale, dims = [1] : (!vector) -> !data
  %y = stablehlo.multiply %normal, %scales : !data
  return %y, %dscale : !data, !vector
}
