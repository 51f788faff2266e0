# ROCm/rccl (tools/topo_expl/models/topo_8p_940vm.xml), stas00/ml-engineering (network/README.md).
description: 8 MI300X in a full mesh, 448 GB/s each; 8 NICs of 400 Gb/s
gpu_model: mi300x
wiring: mesh
nic_rate: 400Gb/s
node:
  gpus: 8
  cpu: sapphire-rapids
  pcie:
    - [[gpu0, nic0], [gpu1, nic1], [gpu2, nic2], [gpu3, nic3]]
    - [[gpu4, nic4], [gpu5, nic5], [gpu6, nic6], [gpu7, nic7]]
