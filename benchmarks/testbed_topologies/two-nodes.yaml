# Two nodes of four GPUs. Each GPU has a link to its node's switch, and a NIC a twelfth as fast.
gpus: [a0, a1, a2, a3, b0, b1, b2, b3]
switches: [a, b, network]
links:
  - {from: a0, to: a, bandwidth: 48Mb/s, kind: fabric}
  - {from: a1, to: a, bandwidth: 48Mb/s, kind: fabric}
  - {from: a2, to: a, bandwidth: 48Mb/s, kind: fabric}
  - {from: a3, to: a, bandwidth: 48Mb/s, kind: fabric}
  - {from: b0, to: b, bandwidth: 48Mb/s, kind: fabric}
  - {from: b1, to: b, bandwidth: 48Mb/s, kind: fabric}
  - {from: b2, to: b, bandwidth: 48Mb/s, kind: fabric}
  - {from: b3, to: b, bandwidth: 48Mb/s, kind: fabric}
  - {from: a0, to: network, bandwidth: 4Mb/s, kind: network}
  - {from: a1, to: network, bandwidth: 4Mb/s, kind: network}
  - {from: a2, to: network, bandwidth: 4Mb/s, kind: network}
  - {from: a3, to: network, bandwidth: 4Mb/s, kind: network}
  - {from: b0, to: network, bandwidth: 4Mb/s, kind: network}
  - {from: b1, to: network, bandwidth: 4Mb/s, kind: network}
  - {from: b2, to: network, bandwidth: 4Mb/s, kind: network}
  - {from: b3, to: network, bandwidth: 4Mb/s, kind: network}
