// ARGS: -p qhpi-select-kernels,htp-place,htp-schedule,htp-validate
!t = !qhpi.tensor<1x8x8x32xquint8>
qhpi.graph subgraph 0 partition 0 inputs [0] outputs [1] {
^bb0(%x: !t):
  %y = qhpi.op "toy::InPlace"(%x) : !t loc("0:y")
  qhpi.return %y
  // CHECK:      %[[X:.*]] = htp.buffer tcm 0
  // CHECK-NEXT: %[[LOAD:.*]] = htp.transfer load %x to %[[X]]
  // CHECK-NEXT: %[[Y:.*]] = htp.buffer tcm 0
  // CHECK-NEXT: %[[RUN:.*]] = htp.launch hvx "toy::InPlace" outs(%[[Y]]) ins(%[[X]]) after(%[[LOAD]]) kernel "invert"
  // CHECK-NEXT: htp.transfer store %[[Y]] to %output {{.*}} after(%[[RUN]])
}
