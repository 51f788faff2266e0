# NVIDIA/nccl issue 507, microsoft/taccl. The 48 links between the two boards carry all that 8 GPUs
# can send, so the 12 switches act as one. The fabric is TACCL's, where any NIC reaches any other.
description: 16 V100 on NVSwitch, 150 GB/s each; 8 NICs of 100 Gb/s
gpu_model: v100
wiring: switch
nic_rate: 100Gb/s
fabric: switch
node:
  gpus: 16
  cpu: skylake
  pcie:
    - [[[gpu0, gpu1, nic0], [gpu2, gpu3, nic1]], [[gpu4, gpu5, nic2], [gpu6, gpu7, nic3]]]
    - [[[gpu8, gpu9, nic4], [gpu10, gpu11, nic5]], [[gpu12, gpu13, nic6], [gpu14, gpu15, nic7]]]
