// ARGS: -p tfl-fold
tfl.subgraph 0 "main" {tensors = [[0, "x"], [1, "like"]], is_entry = true} body {
^bb0(%x: !tfl.tensor<24xint8, 0.5, 0>, %like: !tfl.tensor<4x6xint8, 0.5, 0>):
  %shape = tfl.op 0 "SHAPE" (%like) {tensors = [[2, "shape"]], options = {out_type = "INT32"}} : !tfl.tensor<int32>
  %y = tfl.op 1 "RESHAPE" (%x, %shape) {tensors = [[3, "y"]]} : !tfl.tensor<1xint8, 0.5, 0>
  tfl.return (%y)
  // CHECK:      "SHAPE" {{.*}} folded = [dense int32[2] = [4, 6]]} : !tfl.tensor<2xint32>
  // CHECK-NEXT: "RESHAPE" {{.*}} : !tfl.tensor<4x6xint8, 0.5, 0>
}
