# ROCm/rccl (tools/topo_expl/models/topo_16p1h.xml): one NIC beside each card of two dies.
description: 8 MI250 cards as 16 dies, linked directly, 350 GB/s each; 8 NICs of 200 Gb/s
gpu_model: mi250
wiring: mi250
nic_rate: 200Gb/s
node:
  gpus: 16
  cpu: amd
  pcie:
    - [[[gpu0, gpu1, nic0], [gpu2, gpu3, nic1]], [[gpu4, gpu5, nic2], [gpu6, gpu7, nic3]]]
    - [[[gpu8, gpu9, nic4], [gpu10, gpu11, nic5]], [[gpu12, gpu13, nic6], [gpu14, gpu15, nic7]]]
