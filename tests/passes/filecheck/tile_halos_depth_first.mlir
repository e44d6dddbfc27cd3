// ARGS: -p qhpi-tile --vtcm-mb 0.125
!t = !qhpi.tensor<1x48x16x32xquint8>
qhpi.graph subgraph 0 partition 0 inputs [0] outputs [1] {
^bb0(%x: !t):
  %a = qhpi.op "toy::Blocked"(%x) : !t loc("0:a")
  %b = qhpi.op "toy::Below"(%a) : !t loc("1:b")
  qhpi.return %b
  // CHECK:      qhpi.note node 1 "tile" "toy::Below: 6 tiles of 1x8x16x32, set by the overlap of units"
  // CHECK:      %[[A0:.*]] = qhpi.op "toy::Blocked"
  // CHECK:      %[[A1:.*]] = qhpi.op "toy::Blocked"
  // CHECK-NEXT: %[[HALO:.*]] = qhpi.view(%[[A0]][0:1, 0:8, 0:16, 0:32] at [0, 0, 0, 0], %[[A1]][0:1, 0:1, 0:16, 0:32] at [0, 8, 0, 0]) : !qhpi.tensor<1x9x16x32xquint8>
  // CHECK-NEXT: qhpi.op "toy::Below"(%[[HALO]]) : !qhpi.tensor<1x8x16x32xquint8>
  // CHECK:      %[[A2:.*]] = qhpi.op "toy::Blocked"
  // CHECK-NEXT: qhpi.view(%[[A1]][{{.*}}, %[[A2]][
}
