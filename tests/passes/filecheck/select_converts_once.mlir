// ARGS: -p qhpi-select-kernels
!t = !qhpi.tensor<1x8x8x32xquint8>
qhpi.graph subgraph 0 partition 0 inputs [0] outputs [1] {
^bb0(%x: !t):
  %a = qhpi.op "toy::Blocked"(%x) : !t loc("0:a")
  %b = qhpi.op "toy::Mix"(%a, %x) : !t loc("1:b")
  qhpi.return %b
  // CHECK:      %[[FLAT:.*]] = qhpi.copy({{.*}} as flat_4 in tcm>
  // CHECK-NEXT: %[[X:.*]] = qhpi.copy(%[[FLAT]][{{.*}}) {{.*}} as crouton_8 in tcm>
  // CHECK-NEXT: %[[A:.*]] = qhpi.op "toy::Blocked"(%[[X]]) kernel "invert"
  // CHECK-NEXT: %[[B:.*]] = qhpi.op "toy::Mix"(%[[A]], %[[X]])
  // CHECK-NEXT: %[[BACK:.*]] = qhpi.copy(%[[B]][{{.*}}) {{.*}} as flat_4 in tcm>
  // CHECK-NEXT: %[[OUT:.*]] = qhpi.copy(%[[BACK]][{{.*}}) {{.*}} as flat_4 in ddr>
  // CHECK-NEXT: qhpi.return %[[OUT]]
}
