module @jit_step attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<2x4x2x8xf32>, %arg1: tensor<2x4x2x8xf32>) -> (tensor<2x4x2x8xf32> {jax.result_info = "result[0]"}, tensor<2x4x2x8xf32> {jax.result_info = "result[1]"}) {
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %cst_0 = stablehlo.constant dense<1.000000e+00> : tensor<f32>
    %0 = stablehlo.broadcast_in_dim %cst_0, dims = [] : (tensor<f32>) -> tensor<8xf32>
    %1 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<8xf32>
    %2:3 = stablehlo.composite "stablehlo_passes.batch_norm_training" %arg0, %0, %1 {composite_attributes = {epsilon = 9.9999997473787516E-6 : f64, feature_index = 3 : i64}, decomposition = @stablehlo_passes.batch_norm_training, version = 1 : i32} : (tensor<2x4x2x8xf32>, tensor<8xf32>, tensor<8xf32>) -> (tensor<2x4x2x8xf32>, tensor<8xf32>, tensor<8xf32>)
    %3 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<2x4x2x8xf32>
    %4 = stablehlo.maximum %2#0, %3 : tensor<2x4x2x8xf32>
    %5 = stablehlo.compare GT, %2#0, %3, FLOAT : (tensor<2x4x2x8xf32>, tensor<2x4x2x8xf32>) -> tensor<2x4x2x8xi1>
    %6 = stablehlo.select %5, %arg1, %3 : tensor<2x4x2x8xi1>, tensor<2x4x2x8xf32>
    %grad_operand, %grad_scale, %grad_offset = "stablehlo.batch_norm_grad"(%arg0, %0, %2#1, %2#2, %6) <{epsilon = 9.99999974E-6 : f32, feature_index = 3 : i64}> : (tensor<2x4x2x8xf32>, tensor<8xf32>, tensor<8xf32>, tensor<8xf32>, tensor<2x4x2x8xf32>) -> (tensor<2x4x2x8xf32>, tensor<8xf32>, tensor<8xf32>)
    return %4, %grad_operand : tensor<2x4x2x8xf32>, tensor<2x4x2x8xf32>
  }
  func.func private @stablehlo_passes.batch_norm_training(%arg0: tensor<2x4x2x8xf32>, %arg1: tensor<8xf32>, %arg2: tensor<8xf32>) -> (tensor<2x4x2x8xf32>, tensor<8xf32>, tensor<8xf32>) {
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %0 = stablehlo.reduce(%arg0 init: %cst) applies stablehlo.add across dimensions = [0, 1, 2] : (tensor<2x4x2x8xf32>, tensor<f32>) -> tensor<8xf32>
    %cst_0 = stablehlo.constant dense<1.600000e+01> : tensor<f32>
    %1 = stablehlo.broadcast_in_dim %cst_0, dims = [] : (tensor<f32>) -> tensor<8xf32>
    %2 = stablehlo.divide %0, %1 : tensor<8xf32>
    %3 = stablehlo.broadcast_in_dim %2, dims = [3] : (tensor<8xf32>) -> tensor<2x4x2x8xf32>
    %4 = stablehlo.subtract %arg0, %3 : tensor<2x4x2x8xf32>
    %5 = stablehlo.multiply %4, %4 : tensor<2x4x2x8xf32>
    %6 = stablehlo.reduce(%5 init: %cst) applies stablehlo.add across dimensions = [0, 1, 2] : (tensor<2x4x2x8xf32>, tensor<f32>) -> tensor<8xf32>
    %7 = stablehlo.divide %6, %1 : tensor<8xf32>
    %cst_1 = stablehlo.constant dense<9.99999974E-6> : tensor<f32>
    %8 = stablehlo.broadcast_in_dim %cst_1, dims = [] : (tensor<f32>) -> tensor<8xf32>
    %9 = stablehlo.add %7, %8 : tensor<8xf32>
    %10 = stablehlo.rsqrt %9 : tensor<8xf32>
    %11 = stablehlo.multiply %10, %arg1 : tensor<8xf32>
    %12 = stablehlo.broadcast_in_dim %11, dims = [3] : (tensor<8xf32>) -> tensor<2x4x2x8xf32>
    %13 = stablehlo.multiply %4, %12 : tensor<2x4x2x8xf32>
    %14 = stablehlo.broadcast_in_dim %arg2, dims = [3] : (tensor<8xf32>) -> tensor<2x4x2x8xf32>
    %15 = stablehlo.add %13, %14 : tensor<2x4x2x8xf32>
    return %15, %2, %7 : tensor<2x4x2x8xf32>, tensor<8xf32>, tensor<8xf32>
  }
}
