// RUN: stablehlo-passes opt %s --expand-cudnn-calls --split-input-file --verify-diagnostics | FileCheck %s

// Inference becomes plain arithmetic.
// CHECK-LABEL: func.func @inference
// CHECK-NOT: custom_call
// CHECK: stablehlo.multiply
!data = tensor<6x8xf32>
!vector = tensor<8xf32>
func.func @inference(%x: !data, %scale: !vector, %offset: !vector, %mean: !vector, %inverse: !vector) -> !data {
  %y = stablehlo.custom_call @stablehlo_passes.cudnn_batch_norm_inference(%x, %scale, %offset, %mean, %inverse) {
    api_version = 4 : i32, backend_config = {activation = "none", version = 1}
  } : (!data, !vector, !vector, !vector, !vector) -> !data
  return %y : !data
}

// -----

// The call has a setting that this release does not know.
// CHECK-LABEL: func.func @unknown_setting
// CHECK-NEXT: custom_call
!data = tensor<6x8xf32>
!vector = tensor<8xf32>
func.func @unknown_setting(%x: !data, %scale: !vector, %offset: !vector, %mean: !vector, %inverse: !vector) -> !data {
  // expected-remark @below {{doesn't know 'groups' in the call's backend_config}}
  %y = stablehlo.custom_call @stablehlo_passes.cudnn_batch_norm_inference(%x, %scale, %offset, %mean, %inverse) {
    api_version = 4 : i32, backend_config = {activation = "none", groups = 2, version = 1}
  } : (!data, !vector, !vector, !vector, !vector) -> !data
  return %y : !data
}

// -----

// The result is column-major.
// CHECK-LABEL: func.func @column_major
// CHECK-NEXT: custom_call
!data = tensor<6x8xf32>
!vector = tensor<8xf32>
#flat = dense<0> : tensor<1xindex>
func.func @column_major(%x: !data, %scale: !vector, %offset: !vector, %mean: !vector, %inverse: !vector) -> !data {
  // expected-remark @below {{the call has another layout}}
  %y = stablehlo.custom_call @stablehlo_passes.cudnn_batch_norm_inference(%x, %scale, %offset, %mean, %inverse) {
    api_version = 4 : i32, backend_config = {activation = "none", version = 1},
    operand_layouts = [dense<[1, 0]> : tensor<2xindex>, #flat, #flat, #flat, #flat],
    result_layouts = [dense<[0, 1]> : tensor<2xindex>]
  } : (!data, !vector, !vector, !vector, !vector) -> !data
  return %y : !data
}

// -----

// A call that could not run is an error. This one is from a later release.
!data = tensor<6x8xf32>
!vector = tensor<8xf32>
func.func @later_version(%x: !data, %scale: !vector, %offset: !vector, %mean: !vector, %inverse: !vector) -> !data {
  // expected-error @unknown {{its version is 2}}
  %y = stablehlo.custom_call @stablehlo_passes.cudnn_batch_norm_inference(%x, %scale, %offset, %mean, %inverse) {
    api_version = 4 : i32, backend_config = {activation = "none", version = 2}
  } : (!data, !vector, !vector, !vector, !vector) -> !data
  return %y : !data
}

// -----

// The channels are not padded.
!data = tensor<6x3xf32>
!vector = tensor<3xf32>
func.func @odd_channels(%x: !data, %scale: !vector, %offset: !vector, %mean: !vector, %inverse: !vector) -> !data {
  // expected-error @unknown {{the channels are not a multiple of 8}}
  %y = stablehlo.custom_call @stablehlo_passes.cudnn_batch_norm_inference(%x, %scale, %offset, %mean, %inverse) {
    api_version = 4 : i32, backend_config = {activation = "none", version = 1}
  } : (!data, !vector, !vector, !vector, !vector) -> !data
  return %y : !data
}

// -----

// Only training takes a ReLU.
!data = tensor<6x8xf32>
!vector = tensor<8xf32>
func.func @relu(%x: !data, %scale: !vector, %offset: !vector, %mean: !vector, %inverse: !vector) -> !data {
  // expected-error @unknown {{inference has no fused activation}}
  %y = stablehlo.custom_call @stablehlo_passes.cudnn_batch_norm_inference(%x, %scale, %offset, %mean, %inverse) {
    api_version = 4 : i32, backend_config = {activation = "relu", version = 1}
  } : (!data, !vector, !vector, !vector, !vector) -> !data
  return %y : !data
}

// -----

// The configuration lacks a setting.
!data = tensor<6x8xf32>
!vector = tensor<8xf32>
func.func @no_activation(%x: !data, %scale: !vector, %offset: !vector, %mean: !vector, %inverse: !vector) -> !data {
  // expected-error @unknown {{it has no 'activation'}}
  %y = stablehlo.custom_call @stablehlo_passes.cudnn_batch_norm_inference(%x, %scale, %offset, %mean, %inverse) {
    api_version = 4 : i32, backend_config = {version = 1}
  } : (!data, !vector, !vector, !vector, !vector) -> !data
  return %y : !data
}

// -----

// The statistics are missing.
!data = tensor<6x8xf32>
!vector = tensor<8xf32>
func.func @too_few_operands(%x: !data, %scale: !vector, %offset: !vector) -> !data {
  // expected-error @unknown {{expected x:}}
  %y = stablehlo.custom_call @stablehlo_passes.cudnn_batch_norm_inference(%x, %scale, %offset) {
    api_version = 4 : i32, backend_config = {activation = "none", version = 1}
  } : (!data, !vector, !vector) -> !data
  return %y : !data
}
