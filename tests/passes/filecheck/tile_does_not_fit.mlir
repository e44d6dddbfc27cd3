// ARGS: -p qhpi-tile --vtcm-mb 0.125
!t = !qhpi.tensor<1x64x64x32xquint8>
qhpi.graph subgraph 0 partition 0 inputs [0] outputs [1] {
^bb0(%x: !t):
  %y = qhpi.op "toy::Whole"(%x) : !t loc("3:y")
  qhpi.return %y
  // CHECK: node 3 (toy::Whole) does not fit: it needs 262144 bytes, and TCM has 131072
}
