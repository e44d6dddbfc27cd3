// ARGS: -p qhpi-select-kernels,htp-place{headroom=0.0},htp-validate --vtcm-mb 0.006
!t = !qhpi.tensor<1x8x8x32xquint8>
qhpi.graph subgraph 0 partition 0 inputs [0] outputs [1] {
^bb0(%x: !t):
  %a = qhpi.op "toy::Blocked"(%x) : !t loc("0:a")
  %b = qhpi.op "toy::Blocked"(%a) : !t loc("1:b")
  %c = qhpi.op "toy::Blocked"(%b) : !t loc("2:c")
  %d = qhpi.op "toy::Mix"(%b, %c) : !t loc("3:d")
  %e = qhpi.op "toy::Mix"(%a, %d) : !t loc("4:e")
  qhpi.return %e
  // Three pages cannot hold a, b, c and d, and a is the one that is needed last.
  // CHECK:      qhpi.note node 0 "place" "part of its result is spilled, since TCM is full"
  // CHECK:      %[[BACKING:.*]] = htp.buffer scratch 0
  // CHECK-NEXT: %[[SPILL:.*]] = htp.transfer spill %a to %[[BACKING]] after
  // CHECK:      htp.launch {{.*}}%[[SPILL]]{{.*}} loc("3:d")
  // CHECK:      htp.transfer fill %[[BACKING]] to
}
