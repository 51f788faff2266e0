# Eight GPUs with no switch: a random connected graph with random rates, and no symmetry.
gpus: [g0, g1, g2, g3, g4, g5, g6, g7]
links:
  - {from: g0, to: g1, bandwidth: 16Mb/s}
  - {from: g0, to: g2, bandwidth: 6Mb/s}
  - {from: g0, to: g3, bandwidth: 6Mb/s}
  - {from: g0, to: g4, bandwidth: 6Mb/s}
  - {from: g0, to: g6, bandwidth: 12Mb/s}
  - {from: g1, to: g3, bandwidth: 8Mb/s}
  - {from: g1, to: g4, bandwidth: 4Mb/s}
  - {from: g1, to: g5, bandwidth: 8Mb/s}
  - {from: g1, to: g6, bandwidth: 12Mb/s}
  - {from: g1, to: g7, bandwidth: 6Mb/s}
  - {from: g2, to: g7, bandwidth: 6Mb/s}
  - {from: g3, to: g5, bandwidth: 8Mb/s}
  - {from: g3, to: g6, bandwidth: 4Mb/s}
  - {from: g3, to: g7, bandwidth: 8Mb/s}
