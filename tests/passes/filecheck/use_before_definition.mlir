// ARGS: 
!t = !qhpi.tensor<1x8x8x32xquint8>
qhpi.graph subgraph 0 partition 0 inputs [0] outputs [1] {
^bb0(%x: !t):
  %b = qhpi.op "toy::Flat"(%a) : !t loc("1:b")
  %a = qhpi.op "toy::Flat"(%x) : !t loc("0:a")
  qhpi.return %b
  // CHECK: this value is not defined before its use
}
