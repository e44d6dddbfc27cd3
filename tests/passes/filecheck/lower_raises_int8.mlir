// ARGS: -p tfl-partition,tfl-lower
!t = !tfl.tensor<1x8xint8, 0.5:-3>
tfl.subgraph @main {
^bb0(%x: !t):
  %y = tfl.custom "Flat"(%x) : !t
  tfl.return(%y)
  // CHECK:      qhpi.graph subgraph 0 partition 0 inputs [0] outputs [1]
  // CHECK:      %[[X:.*]] = qhpi.op "q::QNN_Cast"{{.*}} : !qhpi.tensor<1x1x1x8xquint8, 125, 0.5>
  // CHECK-NEXT: %[[Y:.*]] = qhpi.op "toy::Flat"(%[[X]]) regions<tensor 1 at
  // CHECK-NEXT: qhpi.op "q::QNN_Cast"(%[[Y]]) : !qhpi.tensor<1x1x1x8xqint8, -3, 0.5>
}
