module @jit_step attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<2x4x2x8xbf16>, %arg1: tensor<2x4x2x8xbf16>) -> (tensor<2x4x2x8xbf16> {jax.result_info = "result[0]"}, tensor<2x4x2x8xbf16> {jax.result_info = "result[1]"}) {
    %0:2 = stablehlo.composite "stablehlo_passes.attention" %arg0, %arg0, %arg0 {composite_attributes = {causal = true, scale = 0.35355338454246521 : f64, window = 0 : i64}, decomposition = @stablehlo_passes.attention, version = 1 : i32} : (tensor<2x4x2x8xbf16>, tensor<2x4x2x8xbf16>, tensor<2x4x2x8xbf16>) -> (tensor<2x4x2x8xbf16>, tensor<2x2x4xf32>)
    %1 = stablehlo.transpose %0#0, dims = [0, 2, 3, 1] : (tensor<2x4x2x8xbf16>) -> tensor<2x2x8x4xbf16>
    %2 = stablehlo.reshape %1 : (tensor<2x2x8x4xbf16>) -> tensor<2x2x8x1x4xbf16>
    %3 = stablehlo.transpose %2, dims = [0, 4, 1, 3, 2] : (tensor<2x2x8x1x4xbf16>) -> tensor<2x4x2x1x8xbf16>
    %4 = stablehlo.reshape %3 : (tensor<2x4x2x1x8xbf16>) -> tensor<2x4x2x8xbf16>
    %5:3 = stablehlo.composite "stablehlo_passes.attention_backward" %arg0, %arg0, %arg0, %0#0, %0#1, %arg1 {composite_attributes = {causal = true, scale = 0.35355338454246521 : f64, window = 0 : i64}, decomposition = @stablehlo_passes.attention_backward, version = 1 : i32} : (tensor<2x4x2x8xbf16>, tensor<2x4x2x8xbf16>, tensor<2x4x2x8xbf16>, tensor<2x4x2x8xbf16>, tensor<2x2x4xf32>, tensor<2x4x2x8xbf16>) -> (tensor<2x4x2x8xbf16>, tensor<2x4x2x8xbf16>, tensor<2x4x2x8xbf16>)
    %6 = stablehlo.add %5#2, %5#1 : tensor<2x4x2x8xbf16>
    %7 = stablehlo.add %6, %5#0 : tensor<2x4x2x8xbf16>
    return %4, %7 : tensor<2x4x2x8xbf16>, tensor<2x4x2x8xbf16>
  }
  func.func private @stablehlo_passes.attention(%arg0: tensor<2x4x2x8xbf16>, %arg1: tensor<2x4x2x8xbf16>, %arg2: tensor<2x4x2x8xbf16>) -> (tensor<2x4x2x8xbf16>, tensor<2x2x4xf32>) {
    %0 = stablehlo.reshape %arg0 : (tensor<2x4x2x8xbf16>) -> tensor<2x4x2x1x8xbf16>
    %1 = stablehlo.convert %0 : (tensor<2x4x2x1x8xbf16>) -> tensor<2x4x2x1x8xf32>
    %2 = stablehlo.convert %arg1 : (tensor<2x4x2x8xbf16>) -> tensor<2x4x2x8xf32>
    %3 = stablehlo.dot_general %1, %2, batching_dims = [0, 2] x [0, 2], contracting_dims = [4] x [3] : (tensor<2x4x2x1x8xf32>, tensor<2x4x2x8xf32>) -> tensor<2x2x4x1x4xf32>
    %4 = stablehlo.reshape %3 : (tensor<2x2x4x1x4xf32>) -> tensor<2x2x4x4xf32>
    %cst = stablehlo.constant dense<0.353553385> : tensor<f32>
    %5 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<2x2x4x4xf32>
    %6 = stablehlo.multiply %4, %5 : tensor<2x2x4x4xf32>
    %7 = stablehlo.iota dim = 2 : tensor<2x2x4x4xi32>
    %8 = stablehlo.iota dim = 3 : tensor<2x2x4x4xi32>
    %9 = stablehlo.subtract %7, %8 : tensor<2x2x4x4xi32>
    %c = stablehlo.constant dense<0> : tensor<i32>
    %10 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i32>) -> tensor<2x2x4x4xi32>
    %11 = stablehlo.compare GE, %9, %10 : (tensor<2x2x4x4xi32>, tensor<2x2x4x4xi32>) -> tensor<2x2x4x4xi1>
    %cst_0 = stablehlo.constant dense<0xFF800000> : tensor<f32>
    %12 = stablehlo.broadcast_in_dim %cst_0, dims = [] : (tensor<f32>) -> tensor<2x2x4x4xf32>
    %13 = stablehlo.select %11, %6, %12 : tensor<2x2x4x4xi1>, tensor<2x2x4x4xf32>
    %14 = stablehlo.reduce(%13 init: %cst_0) applies stablehlo.maximum across dimensions = [3] : (tensor<2x2x4x4xf32>, tensor<f32>) -> tensor<2x2x4xf32>
    %15 = stablehlo.broadcast_in_dim %14, dims = [0, 1, 2] : (tensor<2x2x4xf32>) -> tensor<2x2x4x4xf32>
    %16 = stablehlo.subtract %13, %15 : tensor<2x2x4x4xf32>
    %17 = stablehlo.exponential %16 : tensor<2x2x4x4xf32>
    %cst_1 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %18 = stablehlo.reduce(%17 init: %cst_1) applies stablehlo.add across dimensions = [3] : (tensor<2x2x4x4xf32>, tensor<f32>) -> tensor<2x2x4xf32>
    %19 = stablehlo.broadcast_in_dim %18, dims = [0, 1, 2] : (tensor<2x2x4xf32>) -> tensor<2x2x4x4xf32>
    %20 = stablehlo.divide %17, %19 : tensor<2x2x4x4xf32>
    %21 = stablehlo.reshape %20 : (tensor<2x2x4x4xf32>) -> tensor<2x2x1x4x4xf32>
    %22 = stablehlo.convert %21 : (tensor<2x2x1x4x4xf32>) -> tensor<2x2x1x4x4xbf16>
    %23 = stablehlo.convert %22 : (tensor<2x2x1x4x4xbf16>) -> tensor<2x2x1x4x4xf32>
    %24 = stablehlo.convert %arg2 : (tensor<2x4x2x8xbf16>) -> tensor<2x4x2x8xf32>
    %25 = stablehlo.dot_general %23, %24, batching_dims = [0, 1] x [0, 2], contracting_dims = [4] x [1] : (tensor<2x2x1x4x4xf32>, tensor<2x4x2x8xf32>) -> tensor<2x2x1x4x8xf32>
    %26 = stablehlo.transpose %25, dims = [0, 3, 1, 2, 4] : (tensor<2x2x1x4x8xf32>) -> tensor<2x4x2x1x8xf32>
    %27 = stablehlo.reshape %26 : (tensor<2x4x2x1x8xf32>) -> tensor<2x4x2x8xf32>
    %28 = stablehlo.convert %27 : (tensor<2x4x2x8xf32>) -> tensor<2x4x2x8xbf16>
    %29 = stablehlo.log %18 : tensor<2x2x4xf32>
    %30 = stablehlo.add %14, %29 : tensor<2x2x4xf32>
    return %28, %30 : tensor<2x4x2x8xbf16>, tensor<2x2x4xf32>
  }
  func.func private @stablehlo_passes.attention_backward(%arg0: tensor<2x4x2x8xbf16>, %arg1: tensor<2x4x2x8xbf16>, %arg2: tensor<2x4x2x8xbf16>, %arg3: tensor<2x4x2x8xbf16>, %arg4: tensor<2x2x4xf32>, %arg5: tensor<2x4x2x8xbf16>) -> (tensor<2x4x2x8xbf16>, tensor<2x4x2x8xbf16>, tensor<2x4x2x8xbf16>) {
    %0 = stablehlo.reshape %arg0 : (tensor<2x4x2x8xbf16>) -> tensor<2x4x2x1x8xbf16>
    %1 = stablehlo.convert %0 : (tensor<2x4x2x1x8xbf16>) -> tensor<2x4x2x1x8xf32>
    %2 = stablehlo.convert %arg1 : (tensor<2x4x2x8xbf16>) -> tensor<2x4x2x8xf32>
    %3 = stablehlo.dot_general %1, %2, batching_dims = [0, 2] x [0, 2], contracting_dims = [4] x [3] : (tensor<2x4x2x1x8xf32>, tensor<2x4x2x8xf32>) -> tensor<2x2x4x1x4xf32>
    %4 = stablehlo.reshape %3 : (tensor<2x2x4x1x4xf32>) -> tensor<2x2x4x4xf32>
    %cst = stablehlo.constant dense<0.353553385> : tensor<f32>
    %5 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<2x2x4x4xf32>
    %6 = stablehlo.multiply %4, %5 : tensor<2x2x4x4xf32>
    %7 = stablehlo.iota dim = 2 : tensor<2x2x4x4xi32>
    %8 = stablehlo.iota dim = 3 : tensor<2x2x4x4xi32>
    %9 = stablehlo.subtract %7, %8 : tensor<2x2x4x4xi32>
    %c = stablehlo.constant dense<0> : tensor<i32>
    %10 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i32>) -> tensor<2x2x4x4xi32>
    %11 = stablehlo.compare GE, %9, %10 : (tensor<2x2x4x4xi32>, tensor<2x2x4x4xi32>) -> tensor<2x2x4x4xi1>
    %cst_0 = stablehlo.constant dense<0xFF800000> : tensor<f32>
    %12 = stablehlo.broadcast_in_dim %cst_0, dims = [] : (tensor<f32>) -> tensor<2x2x4x4xf32>
    %13 = stablehlo.select %11, %6, %12 : tensor<2x2x4x4xi1>, tensor<2x2x4x4xf32>
    %14 = stablehlo.broadcast_in_dim %arg4, dims = [0, 1, 2] : (tensor<2x2x4xf32>) -> tensor<2x2x4x4xf32>
    %15 = stablehlo.subtract %13, %14 : tensor<2x2x4x4xf32>
    %16 = stablehlo.exponential %15 : tensor<2x2x4x4xf32>
    %17 = stablehlo.convert %arg3 : (tensor<2x4x2x8xbf16>) -> tensor<2x4x2x8xf32>
    %18 = stablehlo.convert %arg5 : (tensor<2x4x2x8xbf16>) -> tensor<2x4x2x8xf32>
    %19 = stablehlo.multiply %17, %18 : tensor<2x4x2x8xf32>
    %cst_1 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %20 = stablehlo.reduce(%19 init: %cst_1) applies stablehlo.add across dimensions = [3] : (tensor<2x4x2x8xf32>, tensor<f32>) -> tensor<2x4x2xf32>
    %21 = stablehlo.transpose %20, dims = [0, 2, 1] : (tensor<2x4x2xf32>) -> tensor<2x2x4xf32>
    %22 = stablehlo.broadcast_in_dim %21, dims = [0, 1, 2] : (tensor<2x2x4xf32>) -> tensor<2x2x4x4xf32>
    %23 = stablehlo.reshape %arg5 : (tensor<2x4x2x8xbf16>) -> tensor<2x4x2x1x8xbf16>
    %24 = stablehlo.convert %23 : (tensor<2x4x2x1x8xbf16>) -> tensor<2x4x2x1x8xf32>
    %25 = stablehlo.convert %arg2 : (tensor<2x4x2x8xbf16>) -> tensor<2x4x2x8xf32>
    %26 = stablehlo.dot_general %24, %25, batching_dims = [0, 2] x [0, 2], contracting_dims = [4] x [3] : (tensor<2x4x2x1x8xf32>, tensor<2x4x2x8xf32>) -> tensor<2x2x4x1x4xf32>
    %27 = stablehlo.reshape %26 : (tensor<2x2x4x1x4xf32>) -> tensor<2x2x4x4xf32>
    %28 = stablehlo.subtract %27, %22 : tensor<2x2x4x4xf32>
    %29 = stablehlo.multiply %16, %28 : tensor<2x2x4x4xf32>
    %30 = stablehlo.reshape %29 : (tensor<2x2x4x4xf32>) -> tensor<2x2x1x4x4xf32>
    %31 = stablehlo.convert %30 : (tensor<2x2x1x4x4xf32>) -> tensor<2x2x1x4x4xbf16>
    %32 = stablehlo.convert %31 : (tensor<2x2x1x4x4xbf16>) -> tensor<2x2x1x4x4xf32>
    %33 = stablehlo.dot_general %32, %2, batching_dims = [0, 1] x [0, 2], contracting_dims = [4] x [1] : (tensor<2x2x1x4x4xf32>, tensor<2x4x2x8xf32>) -> tensor<2x2x1x4x8xf32>
    %34 = stablehlo.transpose %33, dims = [0, 3, 1, 2, 4] : (tensor<2x2x1x4x8xf32>) -> tensor<2x4x2x1x8xf32>
    %35 = stablehlo.reshape %34 : (tensor<2x4x2x1x8xf32>) -> tensor<2x4x2x8xf32>
    %36 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<2x4x2x8xf32>
    %37 = stablehlo.multiply %35, %36 : tensor<2x4x2x8xf32>
    %38 = stablehlo.dot_general %32, %1, batching_dims = [0, 1] x [0, 2], contracting_dims = [2, 3] x [3, 1] : (tensor<2x2x1x4x4xf32>, tensor<2x4x2x1x8xf32>) -> tensor<2x2x4x8xf32>
    %39 = stablehlo.transpose %38, dims = [0, 2, 1, 3] : (tensor<2x2x4x8xf32>) -> tensor<2x4x2x8xf32>
    %40 = stablehlo.multiply %39, %36 : tensor<2x4x2x8xf32>
    %41 = stablehlo.reshape %16 : (tensor<2x2x4x4xf32>) -> tensor<2x2x1x4x4xf32>
    %42 = stablehlo.convert %41 : (tensor<2x2x1x4x4xf32>) -> tensor<2x2x1x4x4xbf16>
    %43 = stablehlo.convert %42 : (tensor<2x2x1x4x4xbf16>) -> tensor<2x2x1x4x4xf32>
    %44 = stablehlo.dot_general %43, %24, batching_dims = [0, 1] x [0, 2], contracting_dims = [2, 3] x [3, 1] : (tensor<2x2x1x4x4xf32>, tensor<2x4x2x1x8xf32>) -> tensor<2x2x4x8xf32>
    %45 = stablehlo.transpose %44, dims = [0, 2, 1, 3] : (tensor<2x2x4x8xf32>) -> tensor<2x4x2x8xf32>
    %46 = stablehlo.convert %37 : (tensor<2x4x2x8xf32>) -> tensor<2x4x2x8xbf16>
    %47 = stablehlo.convert %40 : (tensor<2x4x2x8xf32>) -> tensor<2x4x2x8xbf16>
    %48 = stablehlo.convert %45 : (tensor<2x4x2x8xf32>) -> tensor<2x4x2x8xbf16>
    return %46, %47, %48 : tensor<2x4x2x8xbf16>, tensor<2x4x2x8xbf16>, tensor<2x4x2x8xbf16>
  }
}
