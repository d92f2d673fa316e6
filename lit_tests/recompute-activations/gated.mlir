// RUN: stablehlo-passes opt %s -p recompute-activations --split-input-file | FileCheck %s
// RUN: stablehlo-passes check %s -p recompute-activations --split-input-file

!x = tensor<4x4xf32>

// The gradient reads the tanh two products later, and its input anyway. So it gets a copy.
// CHECK: %[[H:.*]] = stablehlo.dot_general %arg0, %arg1
// CHECK: %[[AGAIN:.*]] = stablehlo.optimization_barrier {{.*}} %[[H]]
// CHECK: stablehlo.tanh %[[H]]
// CHECK: stablehlo.tanh %[[AGAIN]]
func.func @main(%x: !x, %w: !x) -> !x {
  %h = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !x) -> !x
  %tanh = stablehlo.tanh %h : !x
  %a = stablehlo.multiply %h, %tanh : !x
  %y = stablehlo.dot_general %a, %w, contracting_dims = [1] x [0] : (!x, !x) -> !x
  %da = stablehlo.dot_general %y, %w, contracting_dims = [1] x [1] : (!x, !x) -> !x
  %first = stablehlo.multiply %da, %tanh : !x
  %second = stablehlo.multiply %first, %h : !x
  return %second : !x
}
