"""The tuner's parameters. Work is counted in steps lowered and messages simulated, never in seconds."""

import math

BUDGET = 250_000
"""The most work at one size, which takes a few seconds."""

PIPELINED_BYTES = 64 * 2**20
"""From this size up, a request for one size counts as large for `WIDE_GAP`."""

WIDE_GAP = 0.04
"""A large call this far above its lower bound after a first pass is also given shallow trees."""

WORK_PER_TRY = 1_000
"""The work that any simulation counts as, however short it is."""

WORK_PER_ORDER = 40_000
"""The work that CP-SAT counts as, when it improves the order on the links."""

ORDER_REACH = 0.2
"""The part of the gap between a seed's time and its lower bound that a better order is hoped to close."""

LEAST_GAIN = 0.004
"""No try is made for a smaller expected gain, as a part of the time."""

WORK_PER_GAIN = 2_000_000
"""A try must also be expected to gain 1% for each 20,000 of its work."""

REACH = 0.8
"""The part of the gap between a seed's time and its lower bound that tuning is at first expected to close."""

MOST_GAP = 0.3
"""A wider gap, as a part of the time, shows only that the lower bound is loose."""

DECAY = 0.75
"""The expected gain shrinks by this factor with each try in a row that gains nothing."""

SURVEY_EFFORT = 0.15
"""The part of a full search that is spent on a first pass, which ranks the seeds and the sizes."""

WORKLOAD_EFFORT = 2.0
"""The effort for entries routed together, whose simulator takes about half as long for a message."""

NEAR = 1.05
"""A try that is this many times slower than its seed's best is not built on, so its simulation may stop."""

MOVE_PENALTY = 0.02
"""A change ranks lower by this part of the gap for each change that is likelier to gain."""

FAILURE_PENALTY = 0.1
"""A change ranks lower by this part of the gap for each time that it has gained nothing."""

HEADROOMS = (2.0, 1.2, 4.0, math.inf)
"""A connection's capacity over its load, for each number of channels tried, the likeliest first."""

LEAST_PIECE_BYTES = 512
"""No piece is smaller than one 16-byte store from each thread of a warp."""

MERGED_BELOW_BYTES = 256 * 2**10
"""Larger shards gain nothing from sharing a message."""

PIPELINE_DEPTH = 64
"""A pipeline counts as full if one thread block moves this many pieces in the whole time."""

CLEAR_GAIN = 0.008
"""A textbook algorithm that is this much faster wins, however long its file."""

FILLED_BYTES = 2**30
"""From this size up, the winner must fill the links."""
