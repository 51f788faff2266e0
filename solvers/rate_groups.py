"""Groups of nearly equal rates."""

import numpy as np

from synth.model.arrays import Floats

_GAP, _SPREAD = 1.05, 1.25  # between neighbours in a group, and from its lowest figure to its highest


def lowest_of_group(figures: Floats) -> Floats:
    """For each figure, the lowest of those that it is grouped with."""
    values, which = np.unique(figures, return_inverse=True)
    logs = np.log(np.clip(np.abs(values), 1e-300, 1e300))
    starts = np.flatnonzero(np.abs(np.diff(logs, prepend=np.inf)) > np.log(_GAP))
    for start, end in zip(starts, [*starts[1:], len(values)], strict=True):
        if abs(logs[end - 1] - logs[start]) <= np.log(_SPREAD):
            values[start:end] = values[start]
    return values[which]
