// ARGS: -p qhpi-early-rewrite
!t = !qhpi.tensor<1x8x8x32xquint8>
qhpi.graph subgraph 0 partition 0 inputs [0] outputs [1] {
^bb0(%x: !t):
  %y = qhpi.op "toy::Twice"(%x) regions<tensor 1 at [0, 0, 0, 0]> : !t loc("4:y")
  qhpi.return %y
  // CHECK:      qhpi.note node 4 "early_rewrite" "toy::Twice became toy::Either + toy::Flat"
  // CHECK-NEXT: qhpi.note node 4 "package" "toy::Twice"
  // CHECK-NEXT: %[[A:.*]] = qhpi.op "toy::Either"({{.*}}) {{.*}} loc("4:y")
  // CHECK-NEXT: %[[B:.*]] = qhpi.op "toy::Flat"(%[[A]]) regions<tensor 1 at [0, 0, 0, 0]> {{.*}} loc("4:y")
  // CHECK-NEXT: qhpi.return %[[B]]
}
