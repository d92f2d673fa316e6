// An op with an unknown annotation is neither removed nor moved.
//
// RUN: stablehlo-passes opt %s --simplify --split-input-file --verify-diagnostics | FileCheck %s

// Two reshapes would cancel.
// CHECK-LABEL: func.func @reshapes
// CHECK-COUNT-2: stablehlo.reshape
func.func @reshapes(%x: tensor<6xf32>) -> tensor<6xf32> {
  %matrix = stablehlo.reshape %x {my.mark} : (tensor<6xf32>) -> tensor<2x3xf32>
  // expected-remark @below {{reshape is not simplified: reshape carries my.mark}}
  %flat = stablehlo.reshape %matrix : (tensor<2x3xf32>) -> tensor<6xf32>
  return %flat : tensor<6xf32>
}

// -----

// Two transposes would cancel across the op between them.
// CHECK-LABEL: func.func @transposes
// CHECK-COUNT-2: stablehlo.transpose
func.func @transposes(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %there = stablehlo.transpose %x, dims = [1, 0] : (tensor<2x3xf32>) -> tensor<3x2xf32>
  // expected-remark @below {{transposes are not cancelled: tanh carries my.mark}}
  %y = stablehlo.tanh %there {my.mark} : tensor<3x2xf32>
  %back = stablehlo.transpose %y, dims = [1, 0] : (tensor<3x2xf32>) -> tensor<2x3xf32>
  return %back : tensor<2x3xf32>
}

// -----

// The second op repeats the first.
// CHECK-LABEL: func.func @duplicate
// CHECK-COUNT-2: stablehlo.tanh
func.func @duplicate(%x: tensor<6xf32>) -> (tensor<6xf32>, tensor<6xf32>) {
  %first = stablehlo.tanh %x {my.mark} : tensor<6xf32>
  // expected-remark @below {{a duplicate is not removed: tanh carries my.mark}}
  %second = stablehlo.tanh %x {my.mark} : tensor<6xf32>
  return %first, %second : tensor<6xf32>, tensor<6xf32>
}

// -----

// Each device holds one term of a sum, which counts as an annotation on the ops that take it.
// CHECK-LABEL: func.func @main
// CHECK-COUNT-2: stablehlo.negate
module attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["data"=2]>
  func.func @main(%terms: tensor<6xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}], unreduced={"data"}>}) -> (tensor<6xf32>, tensor<6xf32>) {
    %first = stablehlo.negate %terms : tensor<6xf32>
    // expected-remark @below {{negate takes an unreduced value}}
    %second = stablehlo.negate %terms : tensor<6xf32>
    return %first, %second : tensor<6xf32>, tensor<6xf32>
  }
}
