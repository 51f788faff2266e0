# Published summaries of arXiv 2506.12708; the paper itself was not checked. The two tiers of switches
# do not block, so they act as one, with the latency between nodes. The host side is not described
# there, and is drawn with each NIC beside its NPU.
description: 384 Ascend 910C on a non-blocking fabric, 392 GB/s each; 384 NICs of 400 Gb/s
gpu_model: ascend910c
wiring: switch
link_latency: 2us
nic_rate: 400Gb/s
node:
  gpus: 8
  boards: 48
  cpu: arm
  switch_name: ub
  pcie:
    - [[gpu0, nic0], [gpu1, nic1], [gpu2, nic2], [gpu3, nic3]]
    - [[gpu4, nic4], [gpu5, nic5], [gpu6, nic6], [gpu7, nic7]]
