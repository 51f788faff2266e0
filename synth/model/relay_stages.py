"""The stages of an alltoall: to a gateway in the sender's host, along its rail, and on to the receiver.

Ranks fall into *classes*. Every shard from one class to another is divided among the rails in the same way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from synth.model.arrays import Ints, distinct_columns, join
from synth.model.collective import COLLECTIVES, NONE, Demand
from synth.model.staged import Messages, Staged
from synth.model.transfers import TransferTable

_TO_GATEWAY, _ALONG_RAIL, _FROM_GATEWAY = range(3)


@dataclass(frozen=True, eq=False, kw_only=True)
class RelayStages(Staged):
    """A shard for a rank of the same host goes straight there, in the first stage."""

    host: Ints  # of each rank
    rank_class: Ints
    gateway: Ints  # rails by hosts: a rank of the host, or NONE
    chunks: Ints  # sender's class by receiver's class by rail

    @cached_property
    def _census(self) -> Ints:
        """Hosts by classes: the number of ranks."""
        census = np.zeros((self.gateway.shape[1], len(self.chunks)), dtype=np.int64)
        np.add.at(census, (self.host, self.rank_class), 1)
        return census

    @cached_property
    def _legs(self) -> Ints:
        """Rows: the stage, two numbers that name the group, sender, receiver, chunks and transfers."""
        host, census, ranks = self.host, self._census, np.arange(len(self.host))
        elsewhere = (census.sum(axis=0) - census)[host]  # ranks by classes
        kinds, kind = distinct_columns(census.T)
        a, b = np.nonzero(~np.eye(len(census), dtype=bool))
        src, dst = join(host, host)
        ones, whole = np.ones(len(src), dtype=np.int64), self.chunks[0, 0].sum()
        legs = [np.array([_TO_GATEWAY * ones, NONE * ones, host[src], src, dst, whole * ones, ones])]
        for rail, gateway in enumerate(self.gateway):
            amounts = np.array([self.chunks[..., rail], self.chunks[..., rail] > 0])
            out, into = ((each[:, self.rank_class] * elsewhere).sum(axis=2) for each in (amounts, amounts.mT))
            between = (kinds.T @ amounts @ kinds)[:, kind[a], kind[b]]
            each_stage: tuple[tuple[Any, ...], ...] = (
                (_TO_GATEWAY, host, ranks, gateway[host], *out),
                (_ALONG_RAIL, kind[a] * len(census) + kind[b], gateway[a], gateway[b], *between),
                (_FROM_GATEWAY, host, gateway[host], ranks, *into),
            )
            legs += [np.array(np.broadcast_arrays(stage, rail, *rows)) for stage, *rows in each_stage]
        every = np.hstack(legs)
        return every[:, (every[3] != every[4]) & (every[5] > 0)]

    @cached_property
    def _groups(self) -> tuple[Ints, Ints]:
        return distinct_columns(self._legs[:3])

    @cached_property
    def messages(self) -> Messages:
        names, group = self._groups
        order, never = np.argsort(group, kind="stable"), np.zeros(names.shape[1], dtype=bool)
        src, dst, chunks, transfers = self._legs[3:, order]
        return Messages(
            group=group[order],
            src=src,
            dst=dst,
            chunks=chunks,
            transfers=transfers,
            stage=names[0],
            reduces=never,
            in_switch=never,
        )

    @cached_property
    def after(self) -> Ints:
        (stage, rail, _, src, dst, _, _), group, ranks = self._legs, self._groups[1], len(self.host)
        ends = (
            np.array([(stage + later) * len(self.gateway) + rail, end, group])
            for later, end in enumerate((src, dst))
        )
        reads, writes = (distinct_columns(each[:, rail != NONE])[0] for each in ends)
        read, write = join(reads[0] * ranks + reads[1], writes[0] * ranks + writes[1])
        return distinct_columns(np.array([reads[2, read], writes[2, write]]))[0]

    def table_of(self, rank: int | None) -> TransferTable:
        near = np.ones(len(self.host), dtype=bool) if rank is None else self.host == self.host[rank]
        table = self._table(*np.nonzero((near[:, None] | near) & ~np.eye(len(near), dtype=bool)))
        return table if rank is None else table.take((table.src == rank) | (table.dst == rank))

    def one_chunk(self) -> TransferTable:
        table = self._table(np.array([len(self.host) - 1]), np.array([0]))
        return table.take(table.first == 0)

    def renamed(self, rank: Ints) -> "RelayStages":
        old, gateway = np.argsort(rank), np.append(rank, NONE)[self.gateway]
        return replace(self, host=self.host[old], rank_class=self.rank_class[old], gateway=gateway)

    def _table(self, owner: Ints, peer: Ints) -> TransferTable:
        host = self.host
        chunks = self.chunks[self.rank_class[owner], self.rank_class[peer]]
        chunks[host[owner] == host[peer]] = np.eye(len(self.gateway), dtype=np.int64)[0] * chunks[0].sum()
        shard, rail = np.nonzero(chunks)
        owner, peer, first = owner[shard], peer[shard], (chunks.cumsum(axis=1) - chunks)[shard, rail]
        relays = np.where(host[owner] == host[peer], peer, self.gateway[rail, host[np.array([owner, peer])]])
        path = np.array([owner, *relays, peer])
        stage, run = np.nonzero(path[:-1] != path[1:])
        return TransferTable(
            round=stage,
            src=path[stage, run],
            dst=path[stage + 1, run],
            owner=owner[run],
            peer=peer[run],
            first=first[run],
            chunks=chunks[shard, rail][run],
            reduce=np.zeros(len(run), dtype=np.int64),
            route=np.full(len(run), NONE),
        )

    def outline(self) -> list[str]:
        rails, hosts = self.gateway.shape
        return [f"alltoall in {hosts:,} hosts", f"alltoall on {rails} rails", f"alltoall in {hosts:,} hosts"]

    def fault(self, demand: Demand, shares: Sequence[int]) -> str | None:
        """Each chunk then has one path, which visits no rank twice."""
        if demand.collective is not COLLECTIVES["alltoall"]:
            return f"relays do not carry out {demand.collective.name}"
        if (self.chunks.sum(axis=2) != shares[0]).any():
            return "the rails do not together carry each chunk of a shard once"
        hosts = np.arange(self.gateway.shape[1])
        if ((self.host[self.gateway] != hosts) & (self.gateway != NONE)).any():
            return "a gateway is not in its host"
        return (
            "a rail is used in a host that has no gateway on it" if (self._legs[3:5] == NONE).any() else None
        )
