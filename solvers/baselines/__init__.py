"""The algorithms that ours is compared with. Each becomes a `Schedule`."""
