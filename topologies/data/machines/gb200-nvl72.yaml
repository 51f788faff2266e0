# jax-ml/scaling-book (gpus.md). The NICs are general knowledge, and each is drawn on a switch with its GPU.
description: A rack of 72 GB200 on NVSwitch, 900 GB/s each; 72 NICs of 400 Gb/s
gpu_model: gb200
wiring: switch
nic_rate: 400Gb/s
node:
  gpus: 4
  boards: 18
  cpu: arm
  pcie:
    - [[gpu0, nic0], [gpu1, nic1]]
    - [[gpu2, nic2], [gpu3, nic3]]
