# NVIDIA/nccl issue 1505, jax-ml/scaling-book (gpus.md), liangyuRain/ForestColl (topologies.py).
description: 8 A100 on NVSwitch, 300 GB/s each; 8 NICs of 200 Gb/s
gpu_model: a100
wiring: switch
nic_rate: 200Gb/s
node:
  gpus: 8
  cpu: amd
  pcie:
    - [[gpu0, gpu1, nic0, nic1], [gpu2, gpu3, nic2, nic3]]
    - [[gpu4, gpu5, nic4, nic5], [gpu6, gpu7, nic6, nic7]]
