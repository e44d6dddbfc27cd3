// ARGS: -p qhpi-choose-layouts
!t = !qhpi.tensor<1x8x8x32xquint8>
qhpi.graph subgraph 0 partition 0 inputs [0] outputs [1] {
^bb0(%x: !t):
  %a = qhpi.op "toy::Either"(%x) : !t loc("0:a")
  %b = qhpi.op "toy::Flat"(%a) : !t loc("1:b")
  %c = qhpi.op "toy::Blocked"(%b) : !t loc("2:c")
  %d = qhpi.op "toy::Either"(%c) : !t loc("3:d")
  %e = qhpi.op "toy::Blocked"(%d) : !t loc("4:e")
  qhpi.return %e
  // CHECK: "toy::Either"(%x) prefers "invert" : {{.*}} as flat_4> loc("0:a")
  // CHECK: "toy::Either"(%c) prefers "invert#2" : {{.*}} as crouton_8> loc("3:d")
}
