// RUN: stablehlo-passes opt %s --pad-for-tensor-cores --split-input-file --verify-diagnostics | FileCheck %s
// RUN: stablehlo-passes check %s -p pad-for-tensor-cores --split-input-file

// CHECK-LABEL: func.func @main
// CHECK: stablehlo.dot_general{{.*}}(tensor<48x64xbf16>, tensor<64x104xbf16>)
// CHECK: stablehlo.slice {{.*}} [0:47, 0:101]
func.func @main(%x: tensor<47x63xbf16>, %w: tensor<63x101xbf16>) -> tensor<47x101xbf16> {
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<47x63xbf16>, tensor<63x101xbf16>) -> tensor<47x101xbf16>
  return %y : tensor<47x101xbf16>
}

// -----

// The data stays padded, and its end is zeroed before it is summed.
// CHECK-LABEL: func.func @main
// CHECK: %[[FIRST:.*]] = stablehlo.dot_general
// CHECK: %[[COS:.*]] = stablehlo.cosine %[[FIRST]] : tensor<8x32xf16>
// CHECK: %[[ZEROED:.*]] = stablehlo.select %{{.*}}, %[[COS]],
// CHECK: stablehlo.dot_general %[[ZEROED]],
func.func @main(%x: tensor<8x8xf16>, %v: tensor<8x30xf16>, %w: tensor<30x8xf16>) -> tensor<8x8xf32> {
  %h = stablehlo.dot_general %x, %v, contracting_dims = [1] x [0] : (tensor<8x8xf16>, tensor<8x30xf16>) -> tensor<8x30xf16>
  %e = stablehlo.cosine %h : tensor<8x30xf16>
  %y = stablehlo.dot_general %e, %w, contracting_dims = [1] x [0] : (tensor<8x30xf16>, tensor<30x8xf16>) -> tensor<8x8xf32>
  return %y : tensor<8x8xf32>
}

// -----

// The rows are 8 x 197 in all, which is a multiple of 8.
// CHECK-LABEL: func.func @main
// CHECK-SAME: (%arg0: tensor<8x197x16xbf16>
// CHECK-NOT: stablehlo.pad
func.func @main(%x: tensor<8x197x16xbf16>, %w: tensor<16x16xbf16>) -> tensor<8x197x16xbf16> {
  %y = stablehlo.dot_general %x, %w, contracting_dims = [2] x [0] : (tensor<8x197x16xbf16>, tensor<16x16xbf16>) -> tensor<8x197x16xbf16>
  return %y : tensor<8x197x16xbf16>
}
