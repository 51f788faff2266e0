"""A communication hook for DistributedDataParallel."""

import torch
import torch.distributed as dist

from synth.runtime.communicator import Communicator


def allreduce_hook(communicator: Communicator, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average gradients by the communicator's allreduce plan, while the backward pass goes on.

    Register it with `model.register_comm_hook(communicator, allreduce_hook)`.
    """
    gradients = bucket.buffer()
    gradients.div_(communicator.size)  # before the sum, as DDP does, so that half precision cannot overflow
    work = communicator.all_reduce(gradients, async_op=True)
    assert work is not None
    return work.get_future().then(lambda done: done.value()[0])
