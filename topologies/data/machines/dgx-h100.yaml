# jax-ml/scaling-book (gpus.md), and an HGX H200 matrix in openfabric-systems/simllm.
description: 8 H100 or H200 on NVSwitch, 450 GB/s each; 8 NICs of 400 Gb/s
gpu_model: h100
wiring: switch
nic_rate: 400Gb/s
node:
  gpus: 8
  cpu: sapphire-rapids
  pcie:
    - [[gpu0, nic0], [gpu1, nic1], [gpu2, nic2], [gpu3, nic3]]
    - [[gpu4, nic4], [gpu5, nic5], [gpu6, nic6], [gpu7, nic7]]
