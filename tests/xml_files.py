"""MSCCL XML written by hand, and read back with nothing of synth's."""

from collections import Counter
from xml.etree import ElementTree


def step(op, src="i0", dst="o0", cnt=1, wait=(-1, -1), signals=0):
    """Places are a buffer letter and an offset, such as `o3`."""
    return (
        f'type="{op}" srcbuf="{src[0]}" srcoff="{src[1:]}" dstbuf="{dst[0]}" dstoff="{dst[1:]}" cnt="{cnt}"'
        f' depid="{wait[0]}" deps="{wait[1]}" hasdep="{signals}"'
    )


def block(steps, send=-1, recv=-1, chan=0):
    return send, recv, chan, steps


def algo(gpus, coll, chunks, scratch=0, **header):
    ranks = len(gpus)
    top = {
        "name": "test",
        "proto": "Simple",
        "nchannels": 1,
        "nchunksperloop": chunks,
        "ngpus": ranks,
        "coll": coll,
    }
    top |= {"inplace": 0, "outofplace": 1, "minBytes": 0, "maxBytes": 2**33} | header
    inputs = chunks // ranks if coll == "allgather" else chunks
    outputs = chunks // ranks if "scatter" in coll else chunks
    lines = ["<algo " + " ".join(f'{key}="{value}"' for key, value in top.items() if value is not None) + ">"]
    for rank, blocks in enumerate(gpus):
        lines.append(f'<gpu id="{rank}" i_chunks="{inputs}" o_chunks="{outputs}" s_chunks="{scratch}">')
        for number, (send, recv, chan, steps) in enumerate(blocks):
            lines.append(f'<tb id="{number}" send="{send}" recv="{recv}" chan="{chan}">')
            lines += [f'<step s="{s}" {text}/>' for s, text in enumerate(steps)]
            lines.append("</tb>")
        lines.append("</gpu>")
    return "\n".join([*lines, "</algo>"])


def ring(order, coll, channels=1, **header):
    """NCCL's ring, in place, with fused steps. Each channel takes `order`, or its own of a list of orders."""
    orders = order if isinstance(order[0], list) else [order] * channels
    ranks, channels = len(orders[0]), len(orders)
    gpus = [[] for _ in range(ranks)]
    for chan, around in enumerate(orders):
        for position, rank in enumerate(around):
            ops = ["s", *["rcs"] * (ranks - 2), "r"]
            if coll == "allreduce":
                ops = ["s", *["rrs"] * (ranks - 2), "rrcs", *ops[1:]]
            places = [f"o{around[(position - hop) % ranks] * channels + chan}" for hop in range(len(ops))]
            steps = [step(op, place, place) for op, place in zip(ops, places, strict=True)]
            gpus[rank].append(block(steps, around[(position + 1) % ranks], around[position - 1], chan))
    return algo(gpus, coll, ranks * channels, nchannels=channels, inplace=1, outofplace=0, **header)


def sent_shares(text):
    """The part of the whole buffer that each ordered pair of ranks exchanges."""
    root, shares = ElementTree.fromstring(text), Counter()
    for gpu in root:
        for tb in gpu:
            chunks = sum(int(s.get("cnt")) for s in tb if s.get("type").endswith("s"))
            if chunks:
                shares[int(gpu.get("id")), int(tb.get("send"))] += chunks / int(root.get("nchunksperloop"))
    return shares
