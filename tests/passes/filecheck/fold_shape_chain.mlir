// ARGS: -p tfl-fold
tfl.subgraph @main {
^bb0(%x: !tfl.tensor<24xint8, 0.5:0>, %like: !tfl.tensor<4x6xint8, 0.5:0>):
  %shape = tfl.shape(%like) <{out_type = "INT32"}> : !tfl.tensor<int32>
  %y = tfl.reshape(%x, %shape) : !tfl.tensor<1xint8, 0.5:0>
  tfl.return(%y)
  // CHECK:      tfl.shape{{.*}} folded = [#qhpi.data<int32[2] = [4, 6]>]}> : !tfl.tensor<2xint32>
  // CHECK-NEXT: tfl.reshape{{.*}} : !tfl.tensor<4x6xint8, 0.5:0>
}
