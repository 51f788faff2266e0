# Two hosts of two GPUs, for benchmarks/gpu.py. Its plans are kept beside it, for hosts without the solver.
gpus: [a0, a1, b0, b1]
switches: [rail0, rail1]
links:
  - {from: a0, to: a1, bandwidth: 300GB/s, kind: fabric}
  - {from: b0, to: b1, bandwidth: 300GB/s, kind: fabric}
  - {from: a0, to: rail0, bandwidth: 200Gb/s, kind: network}
  - {from: b0, to: rail0, bandwidth: 200Gb/s, kind: network}
  - {from: a1, to: rail1, bandwidth: 200Gb/s, kind: network}
  - {from: b1, to: rail1, bandwidth: 200Gb/s, kind: network}
