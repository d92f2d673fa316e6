module @jit_step attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<2x4x2x8xf32>, %arg1: tensor<2x4x2x8xf32>) -> (tensor<2x4x2x8xf32> {jax.result_info = "result[0]"}, tensor<2x4x2x8xf32> {jax.result_info = "result[1]"}) {
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %cst_0 = stablehlo.constant dense<1.000000e+00> : tensor<f32>
    %0 = stablehlo.broadcast_in_dim %cst_0, dims = [] : (tensor<f32>) -> tensor<8xf32>
    %1 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<8xf32>
    %2:5 = stablehlo.custom_call @stablehlo_passes.cudnn_batch_norm_training(%arg0, %0, %1) {api_version = 4 : i32, backend_config = {activation = "relu", epsilon = 9.99999974E-6 : f32, version = 1 : i64}, operand_layouts = [dense<[3, 2, 1, 0]> : tensor<4xindex>, dense<0> : tensor<1xindex>, dense<0> : tensor<1xindex>], result_layouts = [dense<[3, 2, 1, 0]> : tensor<4xindex>, dense<0> : tensor<1xindex>, dense<0> : tensor<1xindex>, dense<0> : tensor<1xindex>, dense<[3, 2, 1, 0]> : tensor<4xindex>]} : (tensor<2x4x2x8xf32>, tensor<8xf32>, tensor<8xf32>) -> (tensor<2x4x2x8xf32>, tensor<8xf32>, tensor<8xf32>, tensor<8xf32>, tensor<2x4x2x1xui8>)
    %3:3 = stablehlo.custom_call @stablehlo_passes.cudnn_batch_norm_grad(%arg0, %0, %2#1, %2#2, %arg1, %2#4) {api_version = 4 : i32, backend_config = {activation = "relu", version = 1 : i64}, operand_layouts = [dense<[3, 2, 1, 0]> : tensor<4xindex>, dense<0> : tensor<1xindex>, dense<0> : tensor<1xindex>, dense<0> : tensor<1xindex>, dense<[3, 2, 1, 0]> : tensor<4xindex>, dense<[3, 2, 1, 0]> : tensor<4xindex>], result_layouts = [dense<[3, 2, 1, 0]> : tensor<4xindex>, dense<0> : tensor<1xindex>, dense<0> : tensor<1xindex>]} : (tensor<2x4x2x8xf32>, tensor<8xf32>, tensor<8xf32>, tensor<8xf32>, tensor<2x4x2x8xf32>, tensor<2x4x2x1xui8>) -> (tensor<2x4x2x8xf32>, tensor<8xf32>, tensor<8xf32>)
    return %2#0, %3#0 : tensor<2x4x2x8xf32>, tensor<2x4x2x8xf32>
  }
}
