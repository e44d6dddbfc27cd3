// ARGS: -p qhpi-choose-layouts
!t = !qhpi.tensor<1x8x8x32xfloat16>
qhpi.graph subgraph 0 partition 0 inputs [0] outputs [1] {
^bb0(%x: !t):
  %y = qhpi.op "toy::Whole"(%x) : !t loc("7:y")
  qhpi.return %y
  // CHECK: node 7: no kernel of toy::Whole matches (invert: input 0 is FLOAT16, not QUINT8)
}
