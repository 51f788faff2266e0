"""The passes of lowering against programs worked out by hand."""

import pytest

from synth.emit.lowering.channels import ChannelPolicy, DoesNotFitError, assign_channels
from synth.emit.lowering.steps import lower
from synth.model.collective import NONE, Demand
from synth.model.program import Step
from synth.model.schedule import Schedule
from synth.model.symmetry import Symmetry
from synth.model.targets import TARGETS
from synth.model.transfers import Transfer


def schedule(collective, hops, share=1):
    """On 4 ranks. Each hop is a round, a sender, a receiver, an owner, a chunk and whether it reduces."""
    transfers = [Transfer(*hop[:4], NONE, hop[4], 1, hop[5]) for hop in hops]
    return Schedule(Demand.named(collective, 4, None), (share,) * 4, Symmetry(4), transfers)


def gpu(plan, rank, target=TARGETS["msccl"], in_place=True, **policy):
    channels = assign_channels(plan, target, ChannelPolicy(1e9, **policy))
    return lower(plan, channels, target, in_place, [rank])[rank]


def steps(found):
    return [list(block.steps) for block in found.blocks]


RELAY = schedule("reducescatter", [(0, 0, 1, 3, 0, True), (0, 2, 1, 3, 0, True), (1, 1, 3, 3, 0, True)])


def test_a_sum_that_passes_through_lies_in_scratch_and_its_steps_wait_in_turn():
    found = gpu(RELAY, 1)
    assert found.scratch_chunks == 1
    assert steps(found) == [
        [Step("rrc", "i", 3, "s", 0, 1, signals=True)],
        [Step("rrc", "s", 0, "s", 0, 1, 0, 0, signals=True)],
        [Step("s", "s", 0, "s", 0, 1, 1, 0)],
    ]


def test_without_fused_operations_a_second_addend_is_staged():
    assert steps(gpu(RELAY, 1, TARGETS["rccl"]))[:2] == [
        [Step("r", "s", 0, "s", 0, 1), Step("re", "i", 3, "s", 0, 1, signals=True)],
        [Step("r", "s", 1, "s", 1, 1), Step("re", "s", 1, "s", 0, 1, 0, 1, signals=True)],
    ]


def test_a_write_waits_for_every_reader_with_a_nop_for_each_but_one():
    plan = schedule("allreduce", [(0, 0, 1, 0, 0, True), (0, 0, 2, 0, 0, True), (1, 3, 0, 0, 0, False)])
    assert steps(gpu(plan, 0))[2] == [
        Step("nop", "i", NONE, "o", NONE, 0, 0, 0),
        Step("r", "o", 0, "o", 0, 1, 1, 0),
    ]


def test_neighbours_merge_up_to_the_limit_of_a_step():
    plan = schedule("allgather", [(0, 0, 1, 0, chunk, False) for chunk in reversed(range(80))], share=80)
    assert [(s.src_offset, s.chunks) for s in steps(gpu(plan, 0, merge=True))[0]] == [(71, 9), (0, 71)]
    assert [(s.dst_offset, s.chunks) for s in steps(gpu(plan, 1, merge=True))[0]] == [(71, 9), (0, 71)]


@pytest.mark.parametrize("target", ["msccl", "mscclpp"])
@pytest.mark.parametrize("merge", [False, True])
def test_a_rank_with_no_messages_only_copies_its_shard(target, merge):
    plan = schedule("allgather", [(0, 0, 1, 0, 0, False)])
    assert steps(gpu(plan, 2, TARGETS[target], False, merge=merge)) == [[Step("cpy", "i", 0, "o", 2, 1)]]


def test_a_broken_limit_is_named():
    plan = schedule("allgather", [(0, 0, 1, 0, chunk, False) for chunk in range(5)], share=5)
    with pytest.raises(DoesNotFitError, match="needs 5 steps in one thread block and msccl allows 4"):
        gpu(plan, 0, TARGETS["msccl"].tightened(max_steps=4, max_channels=1))
