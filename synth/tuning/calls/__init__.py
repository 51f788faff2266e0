"""The target `nccl`: the fastest plan that is made of the stock library's calls."""
