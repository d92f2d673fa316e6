// RUN: stablehlo-passes opt %s --cudnn-attention --target cuda:sm_80 --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func.func @main
// CHECK: @__cudnn$fmhaSoftmax(%arg0, %arg1, %arg2) {{.*}}CAUSAL{{.*}}sliding_window_length\22: 5
// CHECK-SAME: -> (tensor<2x4x16x32xbf16>, tensor<0xui8>)
// CHECK-NEXT: stablehlo.transpose {{.*}} dims = [0, 2, 1, 3]
// CHECK-NOT: @unused
!q = tensor<2x16x4x32xbf16>
!k = tensor<2x16x2x32xbf16>
func.func @main(%q: !q, %k: !k, %v: !k) -> !q {
  %out = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v {
    composite_attributes = {causal = true, scale = 0.25, window = 5}, decomposition = @unused, version = 1 : i32
  } : (!q, !k, !k) -> !q
  return %out : !q
}
func.func private @unused(!q, !k, !k) -> !q

// -----

// The head size is padded, and beside a bias the lengths are too.
// CHECK-LABEL: func.func @main
// CHECK: @__cudnn$fmhaScaleBiasSoftmax
// CHECK-SAME: (tensor<1x8x2x24xf16>, tensor<1x14x2x24xf16>, tensor<1x14x2x24xf16>, tensor<1x2x8x14xf16>)
// CHECK: stablehlo.slice {{.*}} [0:1, 0:7, 0:2, 0:20]
!q = tensor<1x7x2x20xf16>
!k = tensor<1x13x2x20xf16>
func.func @main(%q: !q, %k: !k, %v: !k, %bias: tensor<1x2x7x13xf32>) -> !q {
  %out = stablehlo.composite "stablehlo_passes.attention" %q, %k, %v, %bias {
    composite_attributes = {causal = false, scale = 0.25, window = 0}, decomposition = @unused, version = 1 : i32
  } : (!q, !k, !k, tensor<1x2x7x13xf32>) -> !q
  return %out : !q
}
func.func private @unused(!q, !k, !k, tensor<1x2x7x13xf32>) -> !q
