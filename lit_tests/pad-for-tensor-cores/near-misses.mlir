// RUN: stablehlo-passes opt %s --pad-for-tensor-cores --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-NOT: stablehlo.pad

// The odd side is split over two devices.
module attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["data"=2]>
  func.func @main(%x: tensor<8x64xbf16>, %w: tensor<64x100xbf16> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"data"}]>}) -> tensor<8x100xbf16> {
    // expected-remark @below {{padding a sharded dimension would add communication}}
    %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<8x64xbf16>, tensor<64x100xbf16>) -> tensor<8x100xbf16>
    return %y : tensor<8x100xbf16>
  }
}

// -----

// An outer `jax.jit` decides the shardings, so the odd side might be split.
module attributes {stablehlo_passes.shardings_unknown} {
  func.func @under_jit(%x: tensor<8x64xbf16>, %w: tensor<64x100xbf16>) -> tensor<8x100xbf16> {
    // expected-remark @below {{optimize the outermost function}}
    %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<8x64xbf16>, tensor<64x100xbf16>) -> tensor<8x100xbf16>
    return %y : tensor<8x100xbf16>
  }
}

// -----

// The batch size is symbolic.
func.func @symbolic(%x: tensor<?x64xbf16>, %w: tensor<64x100xbf16>) -> tensor<?x100xbf16> {
  // expected-remark @below {{is not a plain tensor of a static shape}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<?x64xbf16>, tensor<64x100xbf16>) -> tensor<?x100xbf16>
  return %y : tensor<?x100xbf16>
}

// -----

// The padded product would lose an annotation.
func.func @annotated(%x: tensor<8x64xbf16>, %w: tensor<64x100xbf16>) -> tensor<8x100xbf16> {
  // expected-remark @below {{dot_general carries mhlo.frontend_attributes (group)}}
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] {mhlo.frontend_attributes = {group = "1"}}
      : (tensor<8x64xbf16>, tensor<64x100xbf16>) -> tensor<8x100xbf16>
  return %y : tensor<8x100xbf16>
}

// -----

// Each device keeps its own term of the product, which a slice after it would add up too early.
module attributes {mhlo.num_partitions = 2 : i32} {
  sdy.mesh @mesh = <["data"=2]>
  func.func @main(%x: tensor<8x64xbf16> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"data"}]>}, %w: tensor<64x100xbf16>) -> tensor<8x100xbf16> {
    // expected-remark @below {{dot_general gives an unreduced value}}
    %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<8x64xbf16>, tensor<64x100xbf16>) -> tensor<8x100xbf16>
    %terms = sdy.sharding_constraint %y <@mesh, [{}, {}], unreduced={"data"}> : tensor<8x100xbf16>
    return %terms : tensor<8x100xbf16>
  }
}
