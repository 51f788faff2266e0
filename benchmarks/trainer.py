"""Trains a tiny random Llama with Transformers' Trainer and Accelerate: on gloo, and through synth.launch.

It needs `pip install transformers accelerate`, and downloads nothing. It fails if the losses differ.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tables import Table

RANKS, STEPS = 2, 8


def train(folder: Path) -> None:
    """A user's program, which asks for gloo and does not know of synth."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

    set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(8, (256, 16))]
    arguments = TrainingArguments(
        str(folder),
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=STEPS,
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=data)
    trainer.train()
    if trainer.is_world_process_zero():
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        counts = sys.modules["synth.runtime"].stats() if "synth.runtime" in sys.modules else {}
        seen = {"losses": losses, "planned": counts.get("planned", 0), "stock": counts.get("stock", 0)}
        (folder / "seen.json").write_text(json.dumps(seen))


def run(*launcher: str) -> dict:
    """The ranks get what torchrun would give them, with a store that listens on loopback only."""
    import torch.distributed as dist

    from synth.runtime.bench.processes import loopback_environment

    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    _store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    with tempfile.TemporaryDirectory() as folder:
        shared = {"MASTER_ADDR": host, "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        shared |= {"WORLD_SIZE": str(RANKS), "LOCAL_WORLD_SIZE": str(RANKS), "OMP_NUM_THREADS": "1"}
        shared |= {
            "SYNTH_MODE": "force",
            "SYNTH_PLANS": folder,
            "HF_HUB_OFFLINE": "1",
        } | loopback_environment()
        ranks = [
            subprocess.Popen(
                [sys.executable, *launcher, __file__, folder],
                env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=subprocess.DEVNULL,
            )
            for rank in range(RANKS)
        ]
        try:
            if any(rank.wait() for rank in ranks):
                sys.exit("error: a rank failed")
        finally:
            for rank in ranks:
                rank.kill()
        return json.loads(Path(folder, "seen.json").read_text())


def main() -> int:
    runs = {"gloo": run(), "synth.launch": run("-m", "synth.launch")}
    Table(
        labels=["Backend"],
        figures=["Planned calls", "Passed through", "First loss", "Last loss"],
        rows=(
            [name, seen["planned"], seen["stock"], *(f"{seen['losses'][k]:.6f}" for k in (0, -1))]
            for name, seen in runs.items()
        ),
    ).show()
    stock, ours = runs.values()
    same = all(abs(a - b) <= 1e-5 * a for a, b in zip(stock["losses"], ours["losses"], strict=True))
    return int(not (same and ours["planned"] >= STEPS))


if __name__ == "__main__":
    sys.exit(train(Path(sys.argv[1])) if "RANK" in os.environ else main())
