// RUN: stablehlo-passes opt %s --cudnn-batch-norm --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func.func @main
// CHECK: stablehlo.batch_norm_training
func.func @main(%x: tensor<0x8xf32>, %g: tensor<8xf32>, %b: tensor<8xf32>) -> (tensor<0x8xf32>) {
  // expected-remark @below {{the tensor is empty}}
  %y:3 = "stablehlo.batch_norm_training"(%x, %g, %b) <{epsilon = 1.0e-5 : f32, feature_index = 1 : i64}>
      : (tensor<0x8xf32>, tensor<8xf32>, tensor<8xf32>) -> (tensor<0x8xf32>, tensor<8xf32>, tensor<8xf32>)
  return %y#0 : tensor<0x8xf32>
}

// -----

// CHECK-LABEL: func.func @main
// CHECK: stablehlo.batch_norm_training
func.func @main(%x: tensor<1x8xf32>, %g: tensor<8xf32>, %b: tensor<8xf32>) -> (tensor<1x8xf32>) {
  // expected-remark @below {{cuDNN gives no variance for one value in each channel}}
  %y:3 = "stablehlo.batch_norm_training"(%x, %g, %b) <{epsilon = 1.0e-5 : f32, feature_index = 1 : i64}>
      : (tensor<1x8xf32>, tensor<8xf32>, tensor<8xf32>) -> (tensor<1x8xf32>, tensor<8xf32>, tensor<8xf32>)
  return %y#0 : tensor<1x8xf32>
}

// -----

// CHECK-LABEL: func.func @main
// CHECK: stablehlo.batch_norm_training
func.func @main(%x: tensor<6x8xf64>, %g: tensor<8xf64>, %b: tensor<8xf64>) -> (tensor<6x8xf64>) {
  // expected-remark @below {{cuDNN has no batch norm in f64}}
  %y:3 = "stablehlo.batch_norm_training"(%x, %g, %b) <{epsilon = 1.0e-5 : f32, feature_index = 1 : i64}>
      : (tensor<6x8xf64>, tensor<8xf64>, tensor<8xf64>) -> (tensor<6x8xf64>, tensor<8xf64>, tensor<8xf64>)
  return %y#0 : tensor<6x8xf64>
}

// -----

// CHECK-LABEL: func.func @main
// CHECK: stablehlo.batch_norm_training
func.func @main(%x: tensor<268435456x8xf16>, %g: tensor<8xf16>, %b: tensor<8xf16>) -> (tensor<268435456x8xf16>) {
  // expected-remark @below {{takes fewer than 2^31 elements}}
  %y:3 = "stablehlo.batch_norm_training"(%x, %g, %b) <{epsilon = 1.0e-5 : f32, feature_index = 1 : i64}>
      : (tensor<268435456x8xf16>, tensor<8xf16>, tensor<8xf16>) -> (tensor<268435456x8xf16>, tensor<8xf16>, tensor<8xf16>)
  return %y#0 : tensor<268435456x8xf16>
}

// -----

// CHECK-LABEL: func.func @main
// CHECK: stablehlo.batch_norm_training
func.func @main(%x: tensor<?x8xf32>, %g: tensor<8xf32>, %b: tensor<8xf32>) -> (tensor<?x8xf32>) {
  // expected-remark @below {{is not a plain tensor of a static shape}}
  %y:3 = "stablehlo.batch_norm_training"(%x, %g, %b) <{epsilon = 1.0e-5 : f32, feature_index = 1 : i64}>
      : (tensor<?x8xf32>, tensor<8xf32>, tensor<8xf32>) -> (tensor<?x8xf32>, tensor<8xf32>, tensor<8xf32>)
  return %y#0 : tensor<?x8xf32>
}

// -----

// The data is f32, and the statistics are f64.
// CHECK-LABEL: func.func @main
// CHECK: stablehlo.composite
!data = tensor<6x8xf32>
!vector = tensor<8xf64>
func.func @main(%x: !data, %g: !vector, %b: !vector) -> !data {
  // expected-remark @below {{its statistics are in f64}}
  %y:3 = stablehlo.composite "stablehlo_passes.batch_norm_training" %x, %g, %b {
    composite_attributes = {epsilon = 1.0e-5, feature_index = 1}, decomposition = @unused, version = 1 : i32
  } : (!data, !vector, !vector) -> (!data, !vector, !vector)
  return %y#0 : !data
}
func.func private @unused(!data, !vector, !vector) -> (!data, !vector, !vector)

// -----

// Each device has half of the batch.
// CHECK-LABEL: func.func @main
// CHECK: stablehlo.batch_norm_training
#by_batch = #sdy.sharding<@mesh, [{"data"}, {}]>
module attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["data"=2]>
  func.func @main(%x: tensor<6x8xf32> {sdy.sharding = #by_batch}, %g: tensor<8xf32>, %b: tensor<8xf32>) -> tensor<6x8xf32> {
    // expected-remark @below {{its batch may span devices}}
    %y:3 = "stablehlo.batch_norm_training"(%x, %g, %b) <{epsilon = 1.0e-5 : f32, feature_index = 1 : i64}>
        : (tensor<6x8xf32>, tensor<8xf32>, tensor<8xf32>) -> (tensor<6x8xf32>, tensor<8xf32>, tensor<8xf32>)
    return %y#0 : tensor<6x8xf32>
  }
}

// -----

// The call would lose an annotation.
// CHECK-LABEL: func.func @main
// CHECK: stablehlo.batch_norm_training
func.func @main(%x: tensor<6x8xf32>, %g: tensor<8xf32>, %b: tensor<8xf32>) -> tensor<6x8xf32> {
  // expected-remark @below {{batch_norm_training carries my.mark}}
  %y:3 = "stablehlo.batch_norm_training"(%x, %g, %b) <{epsilon = 1.0e-5 : f32, feature_index = 1 : i64}> {my.mark}
      : (tensor<6x8xf32>, tensor<8xf32>, tensor<8xf32>) -> (tensor<6x8xf32>, tensor<8xf32>, tensor<8xf32>)
  return %y#0 : tensor<6x8xf32>
}

// -----

// Only the ReLU has one, so the batch norm is lowered without it.
// CHECK-LABEL: func.func @main
// CHECK: cudnn_batch_norm_training{{.*}}activation = "none"
// CHECK: stablehlo.maximum
func.func @main(%x: tensor<6x8xf32>, %g: tensor<8xf32>, %b: tensor<8xf32>) -> tensor<6x8xf32> {
  // expected-remark @below {{its ReLU is not fused: maximum carries my.mark}}
  %y:3 = "stablehlo.batch_norm_training"(%x, %g, %b) <{epsilon = 1.0e-5 : f32, feature_index = 1 : i64}>
      : (tensor<6x8xf32>, tensor<8xf32>, tensor<8xf32>) -> (tensor<6x8xf32>, tensor<8xf32>, tensor<8xf32>)
  %zero = stablehlo.constant dense<0.0> : tensor<6x8xf32>
  %relu = stablehlo.maximum %y#0, %zero {my.mark} : tensor<6x8xf32>
  return %relu : tensor<6x8xf32>
}
