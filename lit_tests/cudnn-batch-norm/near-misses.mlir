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
