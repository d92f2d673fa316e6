// RUN: stablehlo-passes opt %s -p 'fold-into-weights{only-profitable=true}' --target cuda --split-input-file --verify-diagnostics | FileCheck %s
// RUN: stablehlo-passes opt %s -p 'fold-into-weights{only-profitable=true round-twice=true}' --target cuda --split-input-file | FileCheck %s --check-prefix=TWICE

// CHECK: stablehlo.convolution(%arg0, %arg1)
// TWICE: %[[PRODUCT:.*]] = stablehlo.convolution
// The scale is unknown, so a select makes the results of an infinite one infinite again.
// TWICE: %[[RESULT:.*]] = stablehlo.select {{.*}}, %[[PRODUCT]] :
// TWICE-NEXT: return %[[RESULT]]
func.func @main(%x: tensor<1048576x3xbf16>, %w: tensor<3x2xbf16>, %s: tensor<2xbf16>) -> tensor<1048576x2xbf16> {
  // expected-remark @below {{the weights are already bf16, and rounding them again may magnify an offset in the input; freeze lets their values be checked, and round-twice=true folds them unchecked}}
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, f]x[i, o]->[b, f], window = {}
      {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<1048576x3xbf16>, tensor<3x2xbf16>) -> tensor<1048576x2xbf16>
  %scale = stablehlo.broadcast_in_dim %s, dims = [1] : (tensor<2xbf16>) -> tensor<1048576x2xbf16>
  %scaled = stablehlo.multiply %y, %scale : tensor<1048576x2xbf16>
  return %scaled : tensor<1048576x2xbf16>
}

// -----

// Each column sums to zero, and would no longer once it is scaled and rounded.
// CHECK: %[[UNSCALED:.*]] = stablehlo.dot_general
// CHECK: stablehlo.multiply %[[UNSCALED]]
// TWICE: %[[PRODUCT:.*]] = stablehlo.dot_general
// TWICE-NEXT: return %[[PRODUCT]]
func.func @main(%x: tensor<1048576x3xbf16>) -> tensor<1048576x2xbf16> {
  %w = stablehlo.constant dense<[[3.0, 7.0], [4.0, 6.0], [-7.0, -13.0]]> : tensor<3x2xbf16>
  %s = stablehlo.constant dense<[0.3, 0.7]> : tensor<2xbf16>
  // expected-remark @below {{rounding them again would magnify an offset in the input, as their values (constant, or known through freeze) show; round-twice=true folds them anyway}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<1048576x3xbf16>, tensor<3x2xbf16>) -> tensor<1048576x2xbf16>
  %scale = stablehlo.broadcast_in_dim %s, dims = [1] : (tensor<2xbf16>) -> tensor<1048576x2xbf16>
  %scaled = stablehlo.multiply %y, %scale : tensor<1048576x2xbf16>
  return %scaled : tensor<1048576x2xbf16>
}
