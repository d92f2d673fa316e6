// RUN: stablehlo-passes opt %s --raise-batch-norm --split-input-file --verify-diagnostics | FileCheck %s
// RUN: stablehlo-passes check %s -p raise-batch-norm --split-input-file

// Inference in f32 is StableHLO's own op. The features are in the middle, and nothing scales them.
// CHECK-LABEL: func.func @main
// CHECK: stablehlo.batch_norm_inference{{.*}}epsilon = 1.000000e-03 : f32, feature_index = 1
// CHECK-NEXT: return
func.func @main(%x: tensor<4x4x4xf32>, %mean: tensor<4xf32>, %v: tensor<4xf32>) -> tensor<4x4x4xf32> {
  %epsilon = stablehlo.constant dense<1.0e-3> : tensor<4xf32>
  %variance = stablehlo.abs %v : tensor<4xf32>
  %0 = stablehlo.add %variance, %epsilon : tensor<4xf32>
  %1 = stablehlo.sqrt %0 : tensor<4xf32>
  %2 = stablehlo.broadcast_in_dim %1, dims = [1] : (tensor<4xf32>) -> tensor<4x4x4xf32>
  %3 = stablehlo.broadcast_in_dim %mean, dims = [1] : (tensor<4xf32>) -> tensor<4x4x4xf32>
  %4 = stablehlo.subtract %x, %3 : tensor<4x4x4xf32>
  %y = stablehlo.divide %4, %2 : tensor<4x4x4xf32>
  return %y : tensor<4x4x4xf32>
}

// -----

// The mean runs along another axis than the variance.
// CHECK-LABEL: func.func @main
// CHECK-NOT: batch_norm
// CHECK: stablehlo.sqrt
func.func @main(%x: tensor<4x4xf32>, %mean: tensor<4xf32>, %v: tensor<4xf32>) -> tensor<4x4xf32> {
  %0 = stablehlo.exponential %v : tensor<4xf32>
  %1 = stablehlo.sqrt %0 : tensor<4xf32>
  %2 = stablehlo.broadcast_in_dim %1, dims = [1] : (tensor<4xf32>) -> tensor<4x4xf32>
  %3 = stablehlo.broadcast_in_dim %mean, dims = [0] : (tensor<4xf32>) -> tensor<4x4xf32>
  %4 = stablehlo.subtract %x, %3 : tensor<4x4xf32>
  %y = stablehlo.divide %4, %2 : tensor<4x4xf32>
  return %y : tensor<4x4xf32>
}

// -----

// Training is a composite, which also gives the variance to its other users.
// CHECK-LABEL: func.func @main
// CHECK: %[[NORM:.*]]:3 = stablehlo.composite "stablehlo_passes.batch_norm_training"
// CHECK-NEXT: return %[[NORM]]#0, %[[NORM]]#2
func.func @main(%x: tensor<6x4xf32>) -> (tensor<6x4xf32>, tensor<4xf32>) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %n = stablehlo.constant dense<6.0> : tensor<4xf32>
  %0 = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0] : (tensor<6x4xf32>, tensor<f32>) -> tensor<4xf32>
  %mean = stablehlo.divide %0, %n : tensor<4xf32>
  %1 = stablehlo.broadcast_in_dim %mean, dims = [1] : (tensor<4xf32>) -> tensor<6x4xf32>
  %centered = stablehlo.subtract %x, %1 : tensor<6x4xf32>
  %2 = stablehlo.multiply %centered, %centered : tensor<6x4xf32>
  %3 = stablehlo.reduce(%2 init: %zero) applies stablehlo.add across dimensions = [0] : (tensor<6x4xf32>, tensor<f32>) -> tensor<4xf32>
  %variance = stablehlo.divide %3, %n : tensor<4xf32>
  %4 = stablehlo.rsqrt %variance : tensor<4xf32>
  %5 = stablehlo.broadcast_in_dim %4, dims = [1] : (tensor<4xf32>) -> tensor<6x4xf32>
  %y = stablehlo.multiply %centered, %5 : tensor<6x4xf32>
  return %y, %variance : tensor<6x4xf32>, tensor<4xf32>
}
