// RUN: stablehlo-passes opt --simplify %s | FileCheck %s

// CHECK-LABEL: func.func @restored
// CHECK-NEXT: chlo.erf %arg0
func.func @restored(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = stablehlo.composite "chlo.erf" %x {decomposition = @plain, version = 1 : i32} : (tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// CHECK-LABEL: func.func @of_another_version
// CHECK-NEXT: stablehlo.composite "chlo.erf"
func.func @of_another_version(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = stablehlo.composite "chlo.erf" %x {decomposition = @plain, version = 2 : i32} : (tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// CHECK-LABEL: func.func @not_valid_ops
// CHECK-NEXT: stablehlo.composite "chlo.top_k"
// CHECK-NEXT: stablehlo.composite "chlo.scan"
// CHECK-NEXT: return
func.func @not_valid_ops(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = stablehlo.composite "chlo.top_k" %x {decomposition = @plain, version = 1 : i32} : (tensor<4xf32>) -> tensor<4xf32>
  %1 = stablehlo.composite "chlo.scan" %0 {composite_attributes = {dimension = "x", operandSegmentSizes = array<i32: 7>}, decomposition = @plain, version = 1 : i32} : (tensor<4xf32>) -> tensor<4xf32>
  return %1 : tensor<4xf32>
}

func.func private @plain(%x: tensor<4xf32>) -> tensor<4xf32> {
  return %x : tensor<4xf32>
}
