// What the evaluator does not know, or can't afford.
//
// RUN: stablehlo-passes opt %s --fold-constants --split-input-file --verify-diagnostics | FileCheck %s

// A fractional order.
// CHECK: chlo.polygamma
func.func @polygamma() -> tensor<f32> {
  %half = stablehlo.constant dense<0.5> : tensor<f32>
  // expected-remark @below {{only for small whole orders}}
  %y = chlo.polygamma %half, %half : tensor<f32>, tensor<f32> -> tensor<f32>
  return %y : tensor<f32>
}

// -----

// An exponent below one.
// CHECK: chlo.zeta
func.func @zeta() -> tensor<f32> {
  %half = stablehlo.constant dense<0.5> : tensor<f32>
  // expected-remark @below {{only where its series converges}}
  %y = chlo.zeta %half, %half : tensor<f32>, tensor<f32> -> tensor<f32>
  return %y : tensor<f32>
}

// -----

// The next number in f8.
// CHECK: chlo.next_after
func.func @next_after() -> tensor<f8E4M3FN> {
  %one = stablehlo.constant dense<1.0> : tensor<f8E4M3FN>
  %two = stablehlo.constant dense<2.0> : tensor<f8E4M3FN>
  // expected-remark @below {{next_after is not evaluated below 16 bits}}
  %y = chlo.next_after %one, %two : tensor<f8E4M3FN>, tensor<f8E4M3FN> -> tensor<f8E4M3FN>
  return %y : tensor<f8E4M3FN>
}

// -----

// Fewer digits than f8's.
// CHECK: stablehlo.reduce_precision
func.func @reduce_precision() -> tensor<f8E4M3FN> {
  %x = stablehlo.constant dense<1.25> : tensor<f8E4M3FN>
  // expected-remark @below {{reduce_precision is not evaluated below 16 bits}}
  %y = stablehlo.reduce_precision %x, format = e4m1 : tensor<f8E4M3FN>
  return %y : tensor<f8E4M3FN>
}

// -----

// The module was printed without its large constants.
// CHECK: stablehlo.negate
func.func @elided() -> tensor<4xf32> {
  // expected-remark @below {{the constant's data is not in the module}}
  %weights = stablehlo.constant dense_resource<__elided__> : tensor<4xf32>
  %y = stablehlo.negate %weights : tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

// The function is only declared.
// CHECK: call
func.func @declared() -> tensor<f32> {
  %one = stablehlo.constant dense<1.0> : tensor<f32>
  // expected-remark @below {{the body of @elsewhere is not known}}
  %y = call @elsewhere(%one) : (tensor<f32>) -> tensor<f32>
  return %y : tensor<f32>
}
func.func private @elsewhere(tensor<f32>) -> tensor<f32>

// -----

// A product of 4096^3 terms.
// CHECK: stablehlo.dot_general
!matrix = tensor<4096x4096xf32>
func.func @costly() -> !matrix {
  %rows = stablehlo.iota dim = 0 : !matrix
  %columns = stablehlo.iota dim = 1 : !matrix
  // expected-remark @below {{it is over the budget for work}}
  %y = stablehlo.dot_general %rows, %columns, contracting_dims = [1] x [0] : (!matrix, !matrix) -> !matrix
  return %y : !matrix
}

// -----

// Calls nest 33 deep.
// CHECK: call
!n = tensor<i32>
func.func @deep() -> !n {
  %one = stablehlo.constant dense<1> : !n
  // expected-remark @below {{nest over 32 deep}}
  %y = call @f1(%one) : (!n) -> !n
  return %y : !n
}
func.func private @f1(%x: !n) -> !n { %0 = call @f2(%x) : (!n) -> !n return %0 : !n }
func.func private @f2(%x: !n) -> !n { %0 = call @f3(%x) : (!n) -> !n return %0 : !n }
func.func private @f3(%x: !n) -> !n { %0 = call @f4(%x) : (!n) -> !n return %0 : !n }
func.func private @f4(%x: !n) -> !n { %0 = call @f5(%x) : (!n) -> !n return %0 : !n }
func.func private @f5(%x: !n) -> !n { %0 = call @f6(%x) : (!n) -> !n return %0 : !n }
func.func private @f6(%x: !n) -> !n { %0 = call @f7(%x) : (!n) -> !n return %0 : !n }
func.func private @f7(%x: !n) -> !n { %0 = call @f8(%x) : (!n) -> !n return %0 : !n }
func.func private @f8(%x: !n) -> !n { %0 = call @f9(%x) : (!n) -> !n return %0 : !n }
func.func private @f9(%x: !n) -> !n { %0 = call @f10(%x) : (!n) -> !n return %0 : !n }
func.func private @f10(%x: !n) -> !n { %0 = call @f11(%x) : (!n) -> !n return %0 : !n }
func.func private @f11(%x: !n) -> !n { %0 = call @f12(%x) : (!n) -> !n return %0 : !n }
func.func private @f12(%x: !n) -> !n { %0 = call @f13(%x) : (!n) -> !n return %0 : !n }
func.func private @f13(%x: !n) -> !n { %0 = call @f14(%x) : (!n) -> !n return %0 : !n }
func.func private @f14(%x: !n) -> !n { %0 = call @f15(%x) : (!n) -> !n return %0 : !n }
func.func private @f15(%x: !n) -> !n { %0 = call @f16(%x) : (!n) -> !n return %0 : !n }
func.func private @f16(%x: !n) -> !n { %0 = call @f17(%x) : (!n) -> !n return %0 : !n }
func.func private @f17(%x: !n) -> !n { %0 = call @f18(%x) : (!n) -> !n return %0 : !n }
func.func private @f18(%x: !n) -> !n { %0 = call @f19(%x) : (!n) -> !n return %0 : !n }
func.func private @f19(%x: !n) -> !n { %0 = call @f20(%x) : (!n) -> !n return %0 : !n }
func.func private @f20(%x: !n) -> !n { %0 = call @f21(%x) : (!n) -> !n return %0 : !n }
func.func private @f21(%x: !n) -> !n { %0 = call @f22(%x) : (!n) -> !n return %0 : !n }
func.func private @f22(%x: !n) -> !n { %0 = call @f23(%x) : (!n) -> !n return %0 : !n }
func.func private @f23(%x: !n) -> !n { %0 = call @f24(%x) : (!n) -> !n return %0 : !n }
func.func private @f24(%x: !n) -> !n { %0 = call @f25(%x) : (!n) -> !n return %0 : !n }
func.func private @f25(%x: !n) -> !n { %0 = call @f26(%x) : (!n) -> !n return %0 : !n }
func.func private @f26(%x: !n) -> !n { %0 = call @f27(%x) : (!n) -> !n return %0 : !n }
func.func private @f27(%x: !n) -> !n { %0 = call @f28(%x) : (!n) -> !n return %0 : !n }
func.func private @f28(%x: !n) -> !n { %0 = call @f29(%x) : (!n) -> !n return %0 : !n }
func.func private @f29(%x: !n) -> !n { %0 = call @f30(%x) : (!n) -> !n return %0 : !n }
func.func private @f30(%x: !n) -> !n { %0 = call @f31(%x) : (!n) -> !n return %0 : !n }
func.func private @f31(%x: !n) -> !n { %0 = call @f32(%x) : (!n) -> !n return %0 : !n }
func.func private @f32(%x: !n) -> !n { %0 = call @f33(%x) : (!n) -> !n return %0 : !n }
func.func private @f33(%x: !n) -> !n { return %x : !n }
