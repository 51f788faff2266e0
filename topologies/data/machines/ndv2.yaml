# Wiring and NIC: microsoft/taccl (INPUT_GUIDE.md), microsoft/TE-CCL (ndv2.py), Azure/azhpc-images (topology/).
description: Azure NDv2, the DGX-1 mesh numbered differently; 1 NIC of 100 Gb/s
gpu_model: v100
wiring: ndv2
nic_rate: 100Gb/s
node:
  gpus: 8
  cpu: skylake
  pcie:
    - [gpu0, gpu1, gpu2, gpu3, nic0]
    - [gpu4, gpu5, gpu6, gpu7]
