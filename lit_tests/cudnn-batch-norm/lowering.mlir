// RUN: stablehlo-passes opt %s --cudnn-batch-norm --split-input-file --verify-diagnostics | FileCheck %s
// RUN: stablehlo-passes check %s -p cudnn-batch-norm,expand-cudnn-calls --split-input-file

// An epsilon of 1e-5 stays as it is, and the variance is only rescaled.
// CHECK-LABEL: func.func @main
// CHECK: %[[CALL:.*]]:4 = stablehlo.custom_call @stablehlo_passes.cudnn_batch_norm_training{{.*}}activation = "none", epsilon = 9.99999974E-6
// CHECK: stablehlo.multiply %[[CALL]]#3
func.func @main(%x: tensor<6x8xf32>, %g: tensor<8xf32>, %b: tensor<8xf32>) -> (tensor<6x8xf32>, tensor<8xf32>) {
  %y:3 = "stablehlo.batch_norm_training"(%x, %g, %b) <{epsilon = 1.0e-5 : f32, feature_index = 1 : i64}>
      : (tensor<6x8xf32>, tensor<8xf32>, tensor<8xf32>) -> (tensor<6x8xf32>, tensor<8xf32>, tensor<8xf32>)
  return %y#0, %y#2 : tensor<6x8xf32>, tensor<8xf32>
}

// -----

// The channels go last, and are padded to a multiple of eight.
// CHECK-LABEL: func.func @main
// CHECK: stablehlo.transpose {{.*}} -> tensor<2x5x3xbf16>
// CHECK: cudnn_batch_norm_training{{.*}} : (tensor<2x5x8xbf16>, tensor<8xf32>, tensor<8xf32>)
func.func @main(%x: tensor<2x3x5xbf16>, %g: tensor<3xbf16>, %b: tensor<3xbf16>) -> (tensor<2x3x5xbf16>) {
  %y:3 = "stablehlo.batch_norm_training"(%x, %g, %b) <{epsilon = 1.0e-5 : f32, feature_index = 1 : i64}>
      : (tensor<2x3x5xbf16>, tensor<3xbf16>, tensor<3xbf16>) -> (tensor<2x3x5xbf16>, tensor<3xbf16>, tensor<3xbf16>)
  return %y#0 : tensor<2x3x5xbf16>
}

// -----

// The add and the ReLU are fused, although the mean is used before the residual exists.
// CHECK-LABEL: func.func @main
// CHECK: stablehlo.sine
// CHECK-NEXT: cudnn_batch_norm_training{{.*}}activation = "add_relu"
// CHECK-NOT: stablehlo.maximum
// CHECK: stablehlo.negate
func.func @main(%x: tensor<6x8xf32>, %g: tensor<8xf32>, %b: tensor<8xf32>) -> (tensor<6x8xf32>, tensor<8xf32>) {
  %zero = stablehlo.constant dense<0.0> : tensor<6x8xf32>
  %y:3 = "stablehlo.batch_norm_training"(%x, %g, %b) <{epsilon = 1.0e-5 : f32, feature_index = 1 : i64}>
      : (tensor<6x8xf32>, tensor<8xf32>, tensor<8xf32>) -> (tensor<6x8xf32>, tensor<8xf32>, tensor<8xf32>)
  %early = stablehlo.negate %y#1 : tensor<8xf32>
  %r = stablehlo.sine %x : tensor<6x8xf32>
  %z = stablehlo.add %y#0, %r : tensor<6x8xf32>
  %out = stablehlo.maximum %z, %zero : tensor<6x8xf32>
  return %out, %early : tensor<6x8xf32>, tensor<8xf32>
}

// -----

// A residual that is made from the statistics can be no operand of the call.
// CHECK-LABEL: func.func @main
// CHECK: cudnn_batch_norm_training{{.*}}activation = "none"
// CHECK: stablehlo.maximum
func.func @main(%x: tensor<6x8xf32>, %g: tensor<8xf32>, %b: tensor<8xf32>) -> (tensor<6x8xf32>) {
  %zero = stablehlo.constant dense<0.0> : tensor<6x8xf32>
  %y:3 = "stablehlo.batch_norm_training"(%x, %g, %b) <{epsilon = 1.0e-5 : f32, feature_index = 1 : i64}>
      : (tensor<6x8xf32>, tensor<8xf32>, tensor<8xf32>) -> (tensor<6x8xf32>, tensor<8xf32>, tensor<8xf32>)
  %r = stablehlo.broadcast_in_dim %y#1, dims = [1] : (tensor<8xf32>) -> tensor<6x8xf32>
  %z = stablehlo.add %y#0, %r : tensor<6x8xf32>
  %out = stablehlo.maximum %z, %zero : tensor<6x8xf32>
  return %out : tensor<6x8xf32>
}

// -----

// The ReLU stays apart if its input is needed too.
// CHECK-LABEL: func.func @main
// CHECK: cudnn_batch_norm_training{{.*}}activation = "none"
// CHECK: stablehlo.maximum
func.func @main(%x: tensor<6x8xf32>, %g: tensor<8xf32>, %b: tensor<8xf32>) -> (tensor<6x8xf32>, tensor<6x8xf32>) {
  %zero = stablehlo.constant dense<0.0> : tensor<6x8xf32>
  %y:3 = "stablehlo.batch_norm_training"(%x, %g, %b) <{epsilon = 1.0e-5 : f32, feature_index = 1 : i64}>
      : (tensor<6x8xf32>, tensor<8xf32>, tensor<8xf32>) -> (tensor<6x8xf32>, tensor<8xf32>, tensor<8xf32>)
  %out = stablehlo.maximum %y#0, %zero : tensor<6x8xf32>
  return %out, %y#0 : tensor<6x8xf32>, tensor<6x8xf32>
}

// -----

// A sign test that no gradient absorbs reads the result of the ReLU instead.
// CHECK-LABEL: func.func @main
// CHECK: %[[CALL:.*]]:5 = {{.*}}activation = "relu"
// CHECK: stablehlo.compare {{ *}}GT, %[[CALL]]#0
func.func @main(%x: tensor<6x8xf32>, %g: tensor<8xf32>, %b: tensor<8xf32>) -> (tensor<6x8xf32>, tensor<6x8xi1>) {
  %zero = stablehlo.constant dense<0.0> : tensor<6x8xf32>
  %y:3 = "stablehlo.batch_norm_training"(%x, %g, %b) <{epsilon = 1.0e-5 : f32, feature_index = 1 : i64}>
      : (tensor<6x8xf32>, tensor<8xf32>, tensor<8xf32>) -> (tensor<6x8xf32>, tensor<8xf32>, tensor<8xf32>)
  %active = stablehlo.compare LT, %zero, %y#0 : (tensor<6x8xf32>, tensor<6x8xf32>) -> tensor<6x8xi1>
  %out = stablehlo.maximum %zero, %y#0 : tensor<6x8xf32>
  return %out, %active : tensor<6x8xf32>, tensor<6x8xi1>
}
