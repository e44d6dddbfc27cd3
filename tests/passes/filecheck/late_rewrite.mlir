// ARGS: -p qhpi-tile,qhpi-late-rewrite
!t = !qhpi.tensor<1x8x8x32xquint8>
qhpi.graph subgraph 0 partition 0 inputs [0] outputs [1] {
^bb0(%x: !t):
  %y = qhpi.op "toy::Late"(%x) : !t loc("0:y")
  qhpi.return %y
  // CHECK:      %[[A:.*]] = qhpi.op "toy::Either"
  // CHECK-NEXT: qhpi.op "toy::Flat"(%[[A]])
}
