// RUN: stablehlo-passes opt %s --fold-constants --verify-diagnostics | FileCheck %s

// The scan takes no step.
// CHECK: chlo.scan
func.func @empty_scan() -> tensor<i32> {
  %none = stablehlo.constant dense<> : tensor<0xi32>
  %zero = stablehlo.constant dense<0> : tensor<i32>
  // expected-remark @below {{a scan over no elements is not evaluated}}
  %sums, %total = chlo.scan(%none) inits (%zero) dimension=0 {
  ^bb0(%x: tensor<i32>, %carry: tensor<i32>):
    %sum = stablehlo.add %x, %carry : tensor<i32>
    stablehlo.return %sum, %sum : tensor<i32>, tensor<i32>
  } : (tensor<0xi32>, tensor<i32>) -> (tensor<0xi32>, tensor<i32>)
  return %total : tensor<i32>
}
