// RUN: stablehlo-passes opt %s -p mixed-precision --split-input-file --verify-diagnostics

!x = tensor<64x128xf32>
!w = tensor<128x128xf32>

func.func @precision(%x: !x, %w: !w) -> !x {
  // expected-remark @below {{it asks for the precision highest}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0], precision = [HIGHEST, HIGHEST] : (!x, !w) -> !x
  return %y : !x
}

// -----

!x = tensor<64x128xf32>
!w = tensor<128x128xf32>

func.func @algorithm(%x: !x, %w: !w) -> !x {
  // expected-remark @below {{it asks for an algorithm}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0],
      algorithm = <lhs_precision_type = tf32, rhs_precision_type = tf32, accumulation_type = f32,
                   lhs_component_count = 1, rhs_component_count = 1, num_primitive_operations = 1,
                   allow_imprecise_accumulation = false> : (!x, !w) -> !x
  return %y : !x
}

// -----

!x = tensor<64x128xf32>
!w = tensor<128x128xf32>

func.func @annotated(%x: !x, %w: !w) -> !x {
  // expected-remark @below {{which is not known to be harmless}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] {mhlo.frontend_attributes = {group = "1"}} : (!x, !w) -> !x
  return %y : !x
}

// -----

func.func @small(%x: tensor<16x16xf32>, %w: tensor<16x16xf32>) -> tensor<16x16xf32> {
  // expected-remark @below {{it is too small to gain}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
      : (tensor<16x16xf32>, tensor<16x16xf32>) -> tensor<16x16xf32>
  return %y : tensor<16x16xf32>
}

// -----

func.func @outer(%x: tensor<1024x1xf32>, %w: tensor<1x512xf32>) -> tensor<1024x512xf32> {
  // expected-remark @below {{it is an outer product}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
      : (tensor<1024x1xf32>, tensor<1x512xf32>) -> tensor<1024x512xf32>
  return %y : tensor<1024x512xf32>
}

// -----

func.func @coordinates(%x: tensor<1024x3xf32>, %w: tensor<3x512xf32>) -> tensor<1024x512xf32> {
  // expected-remark @below {{it sums only 3 terms}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
      : (tensor<1024x3xf32>, tensor<3x512xf32>) -> tensor<1024x512xf32>
  return %y : tensor<1024x512xf32>
}

// -----

func.func @decoding(%x: tensor<1x1024xf32>, %w: tensor<1024x1024xf32>) -> tensor<1x1024xf32> {
  // expected-remark @below {{freeze converts weights once}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
      : (tensor<1x1024xf32>, tensor<1024x1024xf32>) -> tensor<1x1024xf32>
  return %y : tensor<1x1024xf32>
}

// -----

func.func @symbolic(%x: tensor<?x128xf32>, %w: tensor<128x128xf32>) -> tensor<?x128xf32> {
  // expected-remark @below {{its shapes are symbolic}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
      : (tensor<?x128xf32>, tensor<128x128xf32>) -> tensor<?x128xf32>
  return %y : tensor<?x128xf32>
}

// -----

func.func @other_type(%x: tensor<64x128xf32>, %w: tensor<128x128xf32>) -> tensor<64x128xf64> {
  // expected-remark @below {{it also has f64}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
      : (tensor<64x128xf32>, tensor<128x128xf32>) -> tensor<64x128xf64>
  return %y : tensor<64x128xf64>
}

// -----

func.func @old_op(%x: tensor<64x128xf32>, %w: tensor<128x128xf32>) -> tensor<64x128xf32> {
  // expected-remark @below {{it is a stablehlo.dot}}
  %y = stablehlo.dot %x, %w
      : (tensor<64x128xf32>, tensor<128x128xf32>) -> tensor<64x128xf32>
  return %y : tensor<64x128xf32>
}

// -----

!x = tensor<64x128xf32>
!w = tensor<128x128xf32>

func.func @one_hot(%x: !x, %w: !w, %mask: tensor<64x128xi1>) -> !x {
  %picks = stablehlo.convert %mask : (tensor<64x128xi1>) -> !x
  // expected-remark @below {{it is a one-hot product}}
  %y = stablehlo.dot_general %picks, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  return %y : !x
}

// -----

!x = tensor<64x128xf32>
!w = tensor<128x128xf32>

func.func @positions(%x: !x, %w: !w) -> !x {
  %positions = stablehlo.iota dim = 0 : !w
  // expected-remark @below {{an operand holds integers or positions}}
  %y = stablehlo.dot_general %x, %positions, contracting_dims = [1] x [0] : (!x, !w) -> !x
  return %y : !x
}

// -----

!x = tensor<64x128xf32>
!w = tensor<128x128xf32>

func.func @fill(%x: !x, %w: !w, %mask: tensor<64x128xi1>) -> !x {
  %fill = stablehlo.constant dense<-3.4e38> : !x
  %masked = stablehlo.select %mask, %x, %fill : tensor<64x128xi1>, !x
  // expected-remark @below {{may hold a constant that overflows bf16}}
  %y = stablehlo.dot_general %masked, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  return %y : !x
}

// -----

!x = tensor<64x128xf32>
!w = tensor<128x128xf32>

func.func @index(%x: !x, %w: !w) -> tensor<64x128xi32> {
  // expected-remark @below {{it feeds an index or a ranking}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  %bins = stablehlo.convert %y : (!x) -> tensor<64x128xi32>
  return %bins : tensor<64x128xi32>
}

// -----

!x = tensor<64x128xf32>
!w = tensor<128x128xf32>

func.func @equality(%x: !x, %w: !w) -> tensor<64x128xi1> {
  // expected-remark @below {{it feeds a comparison for equality}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  %same = stablehlo.compare EQ, %y, %x : (!x, !x) -> tensor<64x128xi1>
  return %same : tensor<64x128xi1>
}

// -----

!x = tensor<64x128xf32>
!w = tensor<128x128xf32>

func.func @angle(%x: !x, %w: !w) -> !x {
  // expected-remark @below {{it feeds an angle}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  %sine = stablehlo.sine %y : !x
  return %sine : !x
}

// -----

!x = tensor<64x128xf32>
!w = tensor<128x128xf32>

func.func @root(%x: !x, %w: !w) -> !x {
  // expected-remark @below {{it feeds a root or a logarithm}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
  %root = stablehlo.sqrt %y : !x
  return %root : !x
}

// -----

!x = tensor<64x128xf32>
!w = tensor<128x128xf32>

func.func @factorization(%x: !x, %w: !w) -> !w {
  // expected-remark @below {{it feeds a solve or a factorization}}
  %y = stablehlo.dot_general %w, %w, contracting_dims = [1] x [1] : (!w, !w) -> !w
  %factor = stablehlo.cholesky %y, lower = true : !w
  return %factor : !w
}

// -----

!x = tensor<64x128xf32>
!w = tensor<128x128xf32>

func.func @solution(%x: !x, %w: !w) -> !x {
  %factor = stablehlo.cholesky %w, lower = true : !w
  // expected-remark @below {{an operand comes from a solve or a factorization}}
  %y = stablehlo.dot_general %x, %factor, contracting_dims = [1] x [0] : (!x, !w) -> !x
  return %y : !x
}

// -----

!x = tensor<64x128xf32>
!w = tensor<128x128xf32>

func.func @optimizer(%x: !x, %w: !w) -> (!w, !w) {
  %gradient = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0] : (!x, !x) -> !w
  %momentum = stablehlo.add %w, %gradient : !w
  // expected-remark @below {{it works on updated state alone}}
  %y = stablehlo.dot_general %momentum, %momentum, contracting_dims = [1] x [1] : (!w, !w) -> !w
  return %momentum, %y : !w, !w
}

// -----

!x = tensor<64x128xf32>
!w = tensor<128x128xf32>

func.func @convergence(%x: !x, %w: !w, %tolerance: tensor<f32>) -> !x {
  %fixed = stablehlo.while(%state = %x) : !x
  cond {
    %size = stablehlo.reduce(%state init: %tolerance) applies stablehlo.maximum across dimensions = [0, 1]
        : (!x, tensor<f32>) -> tensor<f32>
    %is_far = stablehlo.compare GT, %size, %tolerance : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %is_far : tensor<i1>
  } do {
    // expected-remark @below {{it feeds the condition of a loop}}
    %next = stablehlo.dot_general %state, %w, contracting_dims = [1] x [0] : (!x, !w) -> !x
    stablehlo.return %next : !x
  }
  return %fixed : !x
}
