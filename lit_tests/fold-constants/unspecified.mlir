// Results that the specification leaves open, or on which back ends disagree, are left to the back end.
//
// RUN: stablehlo-passes opt %s --fold-constants --split-input-file --verify-diagnostics | FileCheck %s

// Complex numbers are compared by size.
// CHECK: stablehlo.compare
func.func @complex_order() -> tensor<i1> {
  %z = stablehlo.constant dense<(1.0, 2.0)> : tensor<complex<f32>>
  // expected-remark @below {{XLA does not order complex numbers}}
  %y = stablehlo.compare LT, %z, %z : (tensor<complex<f32>>, tensor<complex<f32>>) -> tensor<i1>
  return %y : tensor<i1>
}

// -----

// A complex remainder.
// CHECK: stablehlo.remainder
func.func @complex_remainder() -> tensor<complex<f32>> {
  %z = stablehlo.constant dense<(1.0, 2.0)> : tensor<complex<f32>>
  // expected-remark @below {{the remainder of complex numbers is not specified}}
  %y = stablehlo.remainder %z, %z : tensor<complex<f32>>
  return %y : tensor<complex<f32>>
}

// -----

// A byte is read as eight booleans.
// CHECK: stablehlo.bitcast_convert
func.func @boolean_bits() -> tensor<8xi1> {
  %byte = stablehlo.constant dense<5> : tensor<i8>
  // expected-remark @below {{the bits of booleans and complex numbers are not specified}}
  %y = stablehlo.bitcast_convert %byte : (tensor<i8>) -> tensor<8xi1>
  return %y : tensor<8xi1>
}

// -----

// A pole.
// CHECK: chlo.digamma
func.func @digamma_of_zero() -> tensor<f32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  // expected-remark @below {{versions of XLA disagree on digamma(0)}}
  %y = chlo.digamma %zero : tensor<f32> -> tensor<f32>
  return %y : tensor<f32>
}

// -----

// A matrix that has no Cholesky factor.
// CHECK: stablehlo.cholesky
func.func @indefinite() -> tensor<2x2xf32> {
  %a = stablehlo.constant dense<[[1.0, 2.0], [2.0, 1.0]]> : tensor<2x2xf32>
  // expected-remark @below {{the matrix is not positive definite}}
  %y = stablehlo.cholesky %a, lower = true : tensor<2x2xf32>
  return %y : tensor<2x2xf32>
}

// -----

// Each element is said to precede every other.
// CHECK: stablehlo.sort
func.func @no_order() -> tensor<3xi32> {
  %x = stablehlo.constant dense<[3, 1, 2]> : tensor<3xi32>
  // expected-remark @below {{the comparator is not a strict order}}
  %y = "stablehlo.sort"(%x) ({
  ^bb0(%a: tensor<i32>, %b: tensor<i32>):
    %differ = stablehlo.compare NE, %a, %b : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %differ : tensor<i1>
  }) {dimension = 0 : i64} : (tensor<3xi32>) -> tensor<3xi32>
  return %y : tensor<3xi32>
}

// -----

// A product of floats gives integers.
// CHECK: stablehlo.dot_general
func.func @integer_result() -> tensor<2x2xi32> {
  %a = stablehlo.constant dense<1.5> : tensor<2x2xf32>
  // expected-remark @below {{of a narrower kind than its operands}}
  %y = stablehlo.dot_general %a, %a, contracting_dims = [1] x [0] : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xi32>
  return %y : tensor<2x2xi32>
}

// -----

// A product asks for TF32.
// CHECK: stablehlo.dot_general
func.func @algorithm() -> tensor<2x2xf32> {
  %a = stablehlo.constant dense<1.5> : tensor<2x2xf32>
  // expected-remark @below {{the product asks for an algorithm}}
  %y = stablehlo.dot_general %a, %a, contracting_dims = [1] x [0], algorithm = <
    lhs_precision_type = tf32, rhs_precision_type = tf32, accumulation_type = f32, lhs_component_count = 1,
    rhs_component_count = 1, num_primitive_operations = 1, allow_imprecise_accumulation = false
  > : (tensor<2x2xf32>, tensor<2x2xf32>) -> tensor<2x2xf32>
  return %y : tensor<2x2xf32>
}

// -----

// The padding is either multiplied, which gives NaN, or skipped.
// CHECK: stablehlo.convolution
func.func @infinite_weight() -> tensor<1x3x1xf32> {
  %x = stablehlo.constant dense<1.0> : tensor<1x2x1xf32>
  %infinity = stablehlo.constant dense<0x7F800000> : tensor<1x1x1xf32>
  // expected-remark @below {{padding times an infinite weight}}
  %y = stablehlo.convolution(%x, %infinity) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {pad = [[1, 0]]}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<1x2x1xf32>, tensor<1x1x1xf32>) -> tensor<1x3x1xf32>
  return %y : tensor<1x3x1xf32>
}

// -----

// Two elements are scattered to the last place and beyond.
// CHECK: stablehlo.scatter
func.func @overhang() -> tensor<4xi32> {
  %x = stablehlo.constant dense<0> : tensor<4xi32>
  %last = stablehlo.constant dense<3> : tensor<1xi32>
  %pair = stablehlo.constant dense<[1, 2]> : tensor<2xi32>
  // expected-remark @below {{a window that is partly outside}}
  %y = "stablehlo.scatter"(%x, %last, %pair) ({
  ^bb0(%old: tensor<i32>, %new: tensor<i32>):
    stablehlo.return %new : tensor<i32>
  }) {
    scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 0>
  } : (tensor<4xi32>, tensor<1xi32>, tensor<2xi32>) -> tensor<4xi32>
  return %y : tensor<4xi32>
}
