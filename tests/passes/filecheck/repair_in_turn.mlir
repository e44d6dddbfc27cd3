// ARGS: -p tfl-repair
// The NPU has no int16 MINIMUM either, so the repair of the clamp is repaired in turn.
tfl.subgraph @main {
^bb0(%x: !tfl.tensor<8xint16, 0.001:0>):
  %y = tfl.add(%x, %x) <{fused_activation_function = "RELU6"}> : !tfl.tensor<8xint16, 0.001:0>
  tfl.return(%y)
  // CHECK:      %[[SUM:.*]] = tfl.add(%x, %x) <{fused_activation_function = "RELU"}>
  // CHECK-NEXT: %[[SIX:.*]] = tfl.constant {{.*}}6000
  // CHECK-NEXT: %[[LESS:.*]] = tfl.less(%[[SUM]], %[[SIX]])
  // CHECK-NEXT: %y = tfl.select_v2(%[[LESS]], %[[SUM]], %[[SIX]])
}
