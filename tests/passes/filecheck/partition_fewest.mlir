// ARGS: --runtime qnn -p tfl-partition
!t = !tfl.tensor<1x8xint8, 0.5:0>
tfl.subgraph @main {
^bb0(%x: !t):
  %a = tfl.relu(%x) : !t
  %b = tfl.matrix_diag(%a) : !t
  %c = tfl.relu(%b) : !t
  %d = tfl.relu6(%a) : !t
  tfl.return(%c, %d)
  // CHECK:      %[[A:.*]], %[[D:.*]] = tfl.partition
  // CHECK-NEXT:   tfl.relu(%x)
  // CHECK-NEXT:   tfl.relu6
  // CHECK:      %[[B:.*]] = tfl.matrix_diag(%[[A]]) <{refusal = {rule = "op-list",
  // CHECK-NEXT: %[[C:.*]] = tfl.partition
  // CHECK-NEXT:   tfl.relu(%[[B]])
  // CHECK:      tfl.return(%[[C]], %[[D]])
}
