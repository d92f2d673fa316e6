// RUN: stablehlo-passes opt %s -p 'cudnn-batch-norm{only-fused=true}' --verify-diagnostics | FileCheck %s

// CHECK: stablehlo.batch_norm_training
func.func @main(%x: tensor<6x8xf16>, %g: tensor<8xf16>, %b: tensor<8xf16>) -> (tensor<6x8xf16>) {
  // expected-remark @below {{only a training batch norm that is followed by a ReLU}}
  %y:3 = "stablehlo.batch_norm_training"(%x, %g, %b) <{epsilon = 1.0e-5 : f32, feature_index = 1 : i64}>
      : (tensor<6x8xf16>, tensor<8xf16>, tensor<8xf16>) -> (tensor<6x8xf16>, tensor<8xf16>, tensor<8xf16>)
  return %y#0 : tensor<6x8xf16>
}
