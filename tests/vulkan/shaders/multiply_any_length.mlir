func.func @multiply(%a: tensor<?xf32>, %b: tensor<?xf32>) -> tensor<?xf32> {
  %product = arith.mulf %a, %b : tensor<?xf32>
  return %product : tensor<?xf32>
}
