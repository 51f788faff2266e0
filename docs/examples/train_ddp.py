"""Train a small model with DistributedDataParallel, averaging its gradients by a synthesized allreduce.

    synth --topo TOPOLOGY --collective allreduce --target plan --out FOLDER
    torchrun --nproc-per-node RANKS train_ddp.py FOLDER

The executor comes from the script in FOLDER, so this host needs only torch and NumPy.
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    parser = argparse.ArgumentParser(description="Train with a synthesized allreduce.")
    parser.add_argument("folder", help="where synth wrote run_allreduce.py and its plan")
    sys.path.insert(0, parser.parse_args().folder)
    from run_allreduce import PLAN, Communicator, allreduce_hook

    local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    on_gpus = torch.cuda.device_count() >= local_ranks
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if local_ranks == int(os.environ["WORLD_SIZE"]) and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    device = "cuda" if on_gpus else "cpu"
    dist.init_process_group("nccl" if on_gpus else "gloo")

    torch.manual_seed(dist.get_rank())
    layers = torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
    model = DistributedDataParallel(layers.to(device))
    model.register_comm_hook(Communicator(PLAN), allreduce_hook)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for step in range(51):
        inputs = torch.randn(64, 32, device=device)
        loss = torch.nn.functional.mse_loss(model(inputs), inputs[:, :4].sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step:2}  loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
