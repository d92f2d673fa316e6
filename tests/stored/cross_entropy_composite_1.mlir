module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<4x6xf32>, %arg1: tensor<8x4xf32>) -> (tensor<f32> {jax.result_info = "result[0]"}, tensor<4x6xf32> {jax.result_info = "result[1]"}) {
    %cst = stablehlo.constant dense<0xFF800000> : tensor<f32>
    %0 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<8xf32>
    %cst_0 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %1 = stablehlo.broadcast_in_dim %cst_0, dims = [] : (tensor<f32>) -> tensor<8xf32>
    %cst_1 = stablehlo.constant dense<1.000000e+00> : tensor<f32>
    %2 = stablehlo.broadcast_in_dim %cst_1, dims = [] : (tensor<f32>) -> tensor<8xf32>
    %3:3 = stablehlo.composite "stablehlo_passes.cross_entropy" %arg1, %arg0, %cst, %0, %1, %cst_0, %2 {composite_attributes = {weight = 1 : i64}, decomposition = @stablehlo_passes.cross_entropy, version = 1 : i32} : (tensor<8x4xf32>, tensor<4x6xf32>, tensor<f32>, tensor<8xf32>, tensor<8xf32>, tensor<f32>, tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>, tensor<6x4xf32>)
    %4 = stablehlo.log %3#1 : tensor<8xf32>
    %5 = stablehlo.add %4, %3#0 : tensor<8xf32>
    %6 = stablehlo.reduce(%5 init: %cst_0) applies stablehlo.add across dimensions = [0] : (tensor<8xf32>, tensor<f32>) -> tensor<f32>
    %7 = stablehlo.transpose %3#2, dims = [1, 0] : (tensor<6x4xf32>) -> tensor<4x6xf32>
    return %6, %7 : tensor<f32>, tensor<4x6xf32>
  }
  func.func private @stablehlo_passes.cross_entropy(%arg0: tensor<8x4xf32>, %arg1: tensor<4x6xf32>, %arg2: tensor<f32>, %arg3: tensor<8xf32>, %arg4: tensor<8xf32>, %arg5: tensor<f32>, %arg6: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>, tensor<6x4xf32>) {
    %0 = stablehlo.dot_general %arg0, %arg1, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<8x4xf32>, tensor<4x6xf32>) -> tensor<8x6xf32>
    %1 = stablehlo.reduce(%0 init: %arg2) applies stablehlo.maximum across dimensions = [1] : (tensor<8x6xf32>, tensor<f32>) -> tensor<8xf32>
    %2 = stablehlo.maximum %arg3, %1 : tensor<8xf32>
    %3 = stablehlo.is_finite %2 : (tensor<8xf32>) -> tensor<8xi1>
    %4 = stablehlo.select %3, %2, %arg4 : tensor<8xi1>, tensor<8xf32>
    %5 = stablehlo.broadcast_in_dim %4, dims = [0] : (tensor<8xf32>) -> tensor<8x6xf32>
    %6 = stablehlo.subtract %0, %5 : tensor<8x6xf32>
    %7 = stablehlo.exponential %6 : tensor<8x6xf32>
    %8 = stablehlo.reduce(%7 init: %arg5) applies stablehlo.add across dimensions = [1] : (tensor<8x6xf32>, tensor<f32>) -> tensor<8xf32>
    %9 = stablehlo.abs %8 : tensor<8xf32>
    %10 = stablehlo.compare GE, %8, %arg4, FLOAT : (tensor<8xf32>, tensor<8xf32>) -> tensor<8xi1>
    %11 = stablehlo.divide %arg6, %9 : tensor<8xf32>
    %12 = stablehlo.select %10, %arg4, %11 : tensor<8xi1>, tensor<8xf32>
    %13 = stablehlo.select %10, %11, %arg4 : tensor<8xi1>, tensor<8xf32>
    %14 = stablehlo.negate %12 : tensor<8xf32>
    %15 = stablehlo.add %13, %14 : tensor<8xf32>
    %16 = stablehlo.broadcast_in_dim %15, dims = [0] : (tensor<8xf32>) -> tensor<8x6xf32>
    %17 = stablehlo.multiply %16, %7 : tensor<8x6xf32>
    %18 = stablehlo.dot_general %17, %arg0, contracting_dims = [0] x [0], precision = [DEFAULT, DEFAULT] : (tensor<8x6xf32>, tensor<8x4xf32>) -> tensor<6x4xf32>
    return %4, %9, %18 : tensor<8xf32>, tensor<8xf32>, tensor<6x4xf32>
  }
}
