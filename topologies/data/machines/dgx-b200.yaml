# jax-ml/scaling-book (gpus.md), and an HGX B200 dump in openfabric-systems/simllm. The NICs are general knowledge.
description: 8 B200 on NVSwitch, 900 GB/s each; 8 NICs of 400 Gb/s
gpu_model: b200
wiring: switch
nic_rate: 400Gb/s
node:
  gpus: 8
  cpu: emerald-rapids
  pcie:
    - [[gpu0, nic0], [gpu1, nic1], [gpu2, nic2], [gpu3, nic3]]
    - [[gpu4, nic4], [gpu5, nic5], [gpu6, nic6], [gpu7, nic7]]
