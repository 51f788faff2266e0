"""Chooses among designs and lowerings by the simulated time of the lowered program."""
