// RUN: stablehlo-passes opt %s -p 'pad-for-tensor-cores{only-profitable=true}' --target cuda:sm_75 --verify-diagnostics | FileCheck %s

// Tensor cores take bf16 from sm_80 on.
// CHECK-NOT: stablehlo.pad
func.func @vocabulary(%x: tensor<4096x768xbf16>, %w: tensor<768x50257xbf16>) -> tensor<4096x50257xbf16> {
  // expected-remark @below {{it would not pay}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<4096x768xbf16>, tensor<768x50257xbf16>) -> tensor<4096x50257xbf16>
  return %y : tensor<4096x50257xbf16>
}
