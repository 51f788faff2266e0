# Wiring and NIC placement: Microway's published `nvidia-smi topo -m`. The NIC rate is general knowledge.
description: 8 V100 in a cube mesh, 150 GB/s each; 4 NICs of 100 Gb/s
gpu_model: v100
wiring: dgx-1
nic_rate: 100Gb/s
node:
  gpus: 8
  cpu: broadwell
  pcie:
    - [[gpu0, gpu1, nic0], [gpu2, gpu3, nic1]]
    - [[gpu4, gpu5, nic2], [gpu6, gpu7, nic3]]
