// ARGS: -p tfl-repair{only=cancel-transposes}
tfl.subgraph @main {
^bb0(%x: !tfl.tensor<2x3xfloat32>):
  %order = tfl.constant int32[2] = [1, 0] : !tfl.tensor<2xint32>
  %there = tfl.transpose(%x, %order) : !tfl.tensor<3x2xfloat32>
  %bent = tfl.tanh(%there) : !tfl.tensor<3x2xfloat32>
  %back = tfl.transpose(%bent, %order) : !tfl.tensor<2x3xfloat32>
  tfl.return(%back)
  // CHECK:      ^bb0
  // CHECK-NEXT: %[[Y:.*]] = tfl.tanh(%x) : !tfl.tensor<2x3xfloat32>
  // CHECK-NEXT: tfl.return(%[[Y]])
}
