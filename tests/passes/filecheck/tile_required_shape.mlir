// ARGS: -p qhpi-tile --vtcm-mb 0.125
!t = !qhpi.tensor<1x64x10x32xquint8>
qhpi.graph subgraph 0 partition 0 inputs [0] outputs [1] {
^bb0(%x: !t):
  %y = qhpi.op "toy::Columns"(%x) : !t loc("0:y")
  qhpi.return %y
  // CHECK: qhpi.op "toy::Columns"{{.*}}<1x64x4x32xquint8>
  // CHECK: qhpi.op "toy::Columns"{{.*}}<1x64x4x32xquint8>
  // CHECK: qhpi.op "toy::Columns"{{.*}}<1x64x2x32xquint8>
}
