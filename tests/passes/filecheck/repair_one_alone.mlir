// ARGS: -p tfl-repair{only=as-reshape}
tfl.subgraph @main {
^bb0(%x: !tfl.tensor<1x4xint32>):
  %row = tfl.squeeze(%x) : !tfl.tensor<4xint32>
  %y = tfl.neg(%row) : !tfl.tensor<4xint32>
  tfl.return(%y)
  // CHECK:      %row = tfl.reshape(%x, {{.*}} : !tfl.tensor<4xint32>
  // CHECK-NEXT: tfl.neg(%row)
}
