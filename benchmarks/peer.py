"""Times Hugging Face's Transformer-XL on one job, and prints its tokens a second as JSON.

It runs in the peer's own environment, so it imports nothing of txl. `run.py` starts it.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import TransfoXLConfig, TransfoXLLMHeadModel

SHAPE = ("n_layer", "d_model", "n_head", "d_head", "d_inner", "dropout", "mem_len")


def build(settings: dict[str, Any], n_token: int, cutoffs: list[int]) -> TransfoXLLMHeadModel:
    config = TransfoXLConfig(
        **{name: settings[name] for name in SHAPE},
        vocab_size=n_token,
        cutoffs=cutoffs,
        d_embed=settings["d_model"],
        div_val=1,
        untie_r=False,
        clamp_len=settings.get("clamp_len", -1),
        same_length=settings.get("same_length", False),
    )
    return TransfoXLLMHeadModel(config)


def stepper(kind: str, model: TransfoXLLMHeadModel, streams: torch.Tensor, length: int) -> Callable[[int], int]:
    """A function that does step n and returns its token count. Memory is full (of zeros) from the start."""
    memory, token = None, streams[:, :1]
    optimizer = torch.optim.Adam(model.parameters(), lr=0.00025)
    model.train(kind == "train")
    torch.set_grad_enabled(kind == "train")

    def read(n: int) -> int:
        nonlocal memory
        segment = streams[:, n * length : (n + 1) * length]
        output = model(segment, mems=memory, labels=segment)
        memory = output.mems
        if kind == "train":
            optimizer.zero_grad()
            output.losses.mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            optimizer.step()
        return segment.numel()

    def generate(_: int) -> int:
        nonlocal memory, token
        output = model(token, mems=memory)
        memory, token = output.mems, torch.multinomial(output.prediction_scores[:, -1].exp(), 1)
        return 1

    return generate if kind == "generate" else read


def main(job: dict[str, Any]) -> None:
    torch.manual_seed(0)
    settings, ids = job["settings"], torch.from_numpy(np.load(job["ids"]).astype(np.int64))
    streams = ids[: len(ids) - len(ids) % settings["batch_size"]].reshape(settings["batch_size"], -1)
    step = stepper(job["kind"], build(settings, job["n_token"], job["cutoffs"]), streams, settings["tgt_len"])
    step(0)
    rates = []
    for n in range(1, job["steps"] + 1):
        began = time.perf_counter()
        rates.append(step(n) / (time.perf_counter() - began))
    print(json.dumps(rates))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
