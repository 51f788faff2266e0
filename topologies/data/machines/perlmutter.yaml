# An NCCL dump in openfabric-systems/simllm: each NUMA node has one GPU and one NIC, in opposite orders.
description: 4 A100 in a full mesh, 300 GB/s each; 4 NICs of 200 Gb/s
gpu_model: a100
wiring: mesh
nic_rate: 200Gb/s
node:
  gpus: 4
  cpu: amd
  pcie: [[gpu3, nic0], [gpu2, nic1], [gpu1, nic2], [gpu0, nic3]]
