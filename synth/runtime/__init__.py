"""Runs plans on torch.distributed. It needs only torch and NumPy."""
