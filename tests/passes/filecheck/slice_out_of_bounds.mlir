// ARGS: 
!t = !qhpi.tensor<1x8x8x32xquint8>
qhpi.graph subgraph 0 partition 0 inputs [0] outputs [1] {
^bb0(%x: !t):
  %y = qhpi.slice %x at [0, 1, 0, 0] : !t
  qhpi.return %y
  // CHECK: slice_out_of_bounds.mlir:5: %y = qhpi.slice: [1, 8, 8, 32] at [0, 1, 0, 0] does not fit in [1, 8, 8, 32]
}
