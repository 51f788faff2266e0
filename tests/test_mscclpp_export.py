"""The mscclpp target. Plans are run on numbers by an interpreter that shares nothing with synth."""

import json
import random
from collections import Counter, defaultdict, deque
from functools import cache

import numpy as np
import pytest
from click.testing import CliRunner

import synth
from synth.cli import cli
from synth.model.errors import NoScheduleError

COLLECTIVES = ["allgather", "reducescatter", "allreduce", "alltoall"]
SMALL = {"nodes": 2, "node_gpus": "0,2"}
WORDS = 2  # in a chunk; a pipeline's pass moves one


@cache
def solved(collective, size):
    return synth.solve("dgx-a100", collective, target="mscclpp", size=size, **SMALL)


class Interpreter:
    """Runs blocks and port queues in a random order. A call's buffers are the caller's until it starts."""

    def __init__(self, plan, seed):
        self.plan, self.chance = plan, random.Random(seed)
        self.counts, self.queues = Counter(), defaultdict(deque)
        self.buffers = [{"s": np.full(gpu["scratch_chunks"] * WORDS, -1)} for gpu in plan["gpus"]]
        for rank, gpu in enumerate(plan["gpus"]):
            sizes = {"i": gpu["input_chunks"] * WORDS, "o": gpu["output_chunks"] * WORDS}
            whole = np.zeros(max(sizes.values()), dtype=int)
            for name, size in sizes.items():
                inside = whole[rank * size :][:size] if size < len(whole) else whole
                self.buffers[rank][name] = inside if plan["inplace"] else inside.copy()

    def run(self, calls):
        """`calls` holds each call's inputs by rank. Ranks go from one call to the next on their own."""
        outputs = [[] for _ in self.buffers]
        running = [self._rank(rank, calls, outputs[rank]) for rank in range(len(outputs))]
        pace, idle = {rank: self.chance.uniform(0.05, 1) for rank in running}, 0
        while running:
            rank = self.chance.choices(running, [pace[each] for each in running])[0]
            moved = next(rank, None)
            if moved is None:
                running.remove(rank)
            if busy := [queue for queue in self.queues.values() if queue and self.chance.random() < 0.1]:
                busy[0].popleft()()
            idle = 0 if moved or busy else idle + 1
            assert idle < 20_000, "deadlock"
        assert not +self.counts
        return list(zip(*outputs, strict=True))

    def _rank(self, rank, calls, outputs):
        for inputs in calls:
            self.buffers[rank]["o"][:] = -1
            self.buffers[rank]["i"][:] = inputs[rank]
            gpu = self.plan["gpus"][rank]
            blocks = [self._ops(gpu, block, block["ops"], None) for block in gpu["threadblocks"]]
            while blocks:
                block = self.chance.choice(blocks)
                if (moved := next(block, None)) is None:
                    blocks.remove(block)
                yield moved is not False
            outputs.append(self.buffers[rank]["o"].copy())

    def _ops(self, gpu, block, ops, lap):
        for op in ops:
            name = op["name"]
            if name == "pipeline":
                for word in range(WORDS):
                    yield from self._ops(gpu, block, op["ops"], word)
            for counter in self._counters(gpu, block, op) if name in ("wait", "sem_acquire") else ():
                while not self.counts[counter]:
                    yield False
                self.counts[counter] -= 1
            actions = self._actions(gpu, block, op, lap)
            if op.get("channel_type") == "port" and name != "wait":
                queue = self.queues[self._counters(gpu, block, op)[0]]
                queue.extend(actions)
                while name == "pwsf" and queue:
                    yield False
            else:
                for action in actions:
                    action()
            yield True

    def _counters(self, gpu, block, op):
        if "semaphore_ids" in op:
            return [(gpu["id"], k) for k in op["semaphore_ids"]]
        kind, found = op["channel_type"], []
        peers = [peer for c in gpu["channels"] if c["channel_type"] == kind for peer in c["connected_to"]]
        own = [k for c in block["channels"] if c["channel_type"] == kind for k in c["channel_ids"]]
        for k in (own[each] for each in op["channel_ids"]):
            ends = (peers[k], gpu["id"]) if op["name"] == "wait" else (gpu["id"], peers[k])
            found.append((kind, *ends, peers[:k].count(peers[k])))
        return found

    def _actions(self, gpu, block, op, lap):
        src, dst = (
            [self._view(gpu, block, o, lap) for o in op.get(key, [])] for key in ("src_buff", "dst_buff")
        )
        if op["name"] == "re":
            return [lambda: np.copyto(dst[0], sum(src))]
        actions = [lambda a=a, b=b: np.copyto(b, a) for a, b in zip(src, dst, strict=True)]
        if op["name"] in ("signal", "pwsf", "sem_release"):
            actions.append(lambda: self.counts.update(self._counters(gpu, block, op)))
        return actions

    def _view(self, gpu, block, operand, lap):
        owner = {"rank": gpu["id"]} | operand
        if "buffer_id" in operand:
            owner = gpu["remote_buffers"][
                block["remote_buffer_refs"][0]["remote_buffer_ids"][operand["buffer_id"]]
            ]
        whole = self.buffers[owner["rank"]][owner["type"]][operand["index"] * WORDS :][
            : operand["size"] * WORDS
        ]
        assert lap is None or operand["size"] == 1
        return whole if lap is None else whole[lap : lap + 1]


def expected(collective, inputs):
    ranks = len(inputs)
    return {
        "allgather": lambda: [inputs.ravel()] * ranks,
        "allreduce": lambda: [inputs.sum(axis=0)] * ranks,
        "reducescatter": lambda: inputs.sum(axis=0).reshape(ranks, -1),
        "alltoall": lambda: inputs.reshape(ranks, ranks, -1).swapaxes(0, 1).reshape(ranks, -1),
    }[collective]()


def operations(block):
    return [inner for op in block["ops"] for inner in (op, *op.get("ops", []))]


@pytest.mark.parametrize("size", ["16KiB", "1GiB"])
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_calls_in_a_row_give_the_right_numbers(collective, size):
    for seed, file in enumerate(solved(collective, size).exports):
        plan = json.loads(file.text)
        calls = np.random.default_rng(seed).integers(
            1, 10**6, (2, 4, plan["gpus"][0]["input_chunks"] * WORDS)
        )
        for inputs, outputs in zip(calls, Interpreter(plan, seed).run(calls), strict=True):
            np.testing.assert_array_equal(outputs, expected(collective, inputs))
        assert ("pipeline" in file.text) == (size == "1GiB")


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_plans_keep_the_executors_rules(collective):
    for file in solved(collective, "1GiB").exports:
        plan = json.loads(file.text)
        assert file.text.startswith('{"name": "synth-')
        misplaced = {"allgather": "i", "reducescatter": "o"}.get(collective) if plan["inplace"] else None
        assert f'"type":"{misplaced}"' not in file.text
        for gpu in plan["gpus"]:
            for group in gpu["channels"]:
                same_node = {peer // 2 == gpu["id"] // 2 for peer in group["connected_to"]}
                assert same_node == {group["channel_type"] == "memory"}
            for block in gpu["threadblocks"]:
                assert len(operations(block)) <= 64
                assert not {op["name"] for op in operations(block)} & {"get", "flush", "pws"}


@pytest.mark.parametrize("size", ["16KiB", "1GiB"])
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_evaluate_agrees_with_solve(collective, size, tmp_path):
    solution = solved(collective, size)
    found = synth.evaluate(solution.save(tmp_path).exports[-1], "dgx-a100", size=size, **SMALL)
    assert not found.errors
    assert found.link_algbw_GBps == pytest.approx(solution.link_algbw_GBps)
    assert found.time_us == pytest.approx(solution.time_us, rel=0.03)


@pytest.mark.parametrize(
    ("collective", "bound"),
    [("allgather", 1040 / 3), ("reducescatter", 1040 / 3), ("allreduce", 520 / 3), ("alltoall", 50)],
)
def test_two_a100_nodes_keep_the_bandwidth(collective, bound):
    solution = synth.solve("dgx-a100", collective, nodes=2, target="mscclpp", layout="out-of-place")
    assert 0.98 * bound <= solution.link_algbw_GBps <= bound * 1.0001


def test_a_range_has_no_holes_and_every_size_is_taken(tmp_path):
    saved = synth.solve("switch:2", "allgather", target="mscclpp", sizes="1KiB..4GiB").save(tmp_path)
    plans = {path: json.loads(path.read_text()) for path in saved.exports}
    assert len({plan["name"] for plan in plans.values()}) == len(plans)
    windows = sorted(
        (p["min_message_size"], p["max_message_size"], k) for k, p in plans.items() if p["inplace"]
    )
    assert [low for low, *_ in windows] + [2**32 + 1] == [1024] + [high + 1 for _, high, _ in windows]
    for low, high, path in windows:
        for size in (low, 1 << high.bit_length() - 1):
            assert synth.verify(path, size=size, ranks=2, in_place=True).chosen


def test_a_window_stays_inside_32_bits():
    plan = json.loads(synth.solve("switch:2", "allgather", target="mscclpp", size="4GiB").exports[0].text)
    assert (plan["min_message_size"], plan["max_message_size"]) == (2**31 - 1, 2**32)


@pytest.mark.parametrize(
    ("topo", "options", "message"),
    [
        ("switch:2", {"size": "8GiB"}, "32-bit offsets.*at most 4GiB"),
        ("line:3", {"size": "4GiB"}, r"scratch.*32-bit offsets reach in calls up to \d+MiB"),
        ("switch:2", {"max_steps": 4}, "operations in one thread block and mscclpp allows 4"),
        ("dgx-2", {"nodes": 2}, "16 GPUs.*allows 8: use --node-gpus"),
        ("dgx-a100", {"nodes": 2, "gpus": "0,1,8"}, "same number of GPUs on every node"),
        ("dgx-a100", {"nodes": 2, "gpus": "0,8,1,9"}, "ranked node by node"),
    ],
)
def test_a_misfit_names_its_limit(topo, options, message):
    with pytest.raises(NoScheduleError, match=message):
        synth.solve(topo, "allreduce", target="mscclpp", **options)


def test_the_command_says_what_the_runtime_needs(tmp_path):
    words = "--topo dgx-1 --nodes 2 --node-gpus 0,1 --collective allgather --target mscclpp --size 1MiB --out"
    texts = []
    for _ in range(2):
        result = CliRunner().invoke(cli, [*words.split(), str(tmp_path)])
        assert result.exit_code == 0
        texts.append((tmp_path / "allgather-inplace.mscclpp.json").read_text())
    assert texts[0] == texts[1]
    for needed in ("MSCCLPP_HCA_DEVICES", "nic0,nic0", "allocation of its own", "mpirun -np 4", "--in_place"):
        assert needed in result.stdout


def test_a_rooted_collective_gets_the_plan_alone():
    solution = synth.solve("switch:2", "broadcast", target="mscclpp")
    assert not solution.exports
    assert "mscclpp has no rooted collectives" in solution.notes[0]
