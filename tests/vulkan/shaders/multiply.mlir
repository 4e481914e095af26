func.func @multiply(%a: tensor<16384xf32>, %b: tensor<16384xf32>) -> tensor<16384xf32> {
  %product = arith.mulf %a, %b : tensor<16384xf32>
  return %product : tensor<16384xf32>
}
