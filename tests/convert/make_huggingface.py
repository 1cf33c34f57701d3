"""Save a random Hugging Face model with its log-probabilities. It needs transformers 4.37.2, and not txl.

    python make_huggingface.py FOLDER [JSON of config changes]

With no changes, it wrote the folder huggingface/ beside this file.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import TransfoXLConfig, TransfoXLLMHeadModel

TGT_LEN, SEGMENTS = 4, 4
CONFIG = {
    "vocab_size": 30,
    "cutoffs": [7, 18],
    "div_val": 2,
    "d_model": 8,
    "d_embed": 8,
    "n_head": 2,
    "d_head": 3,
    "d_inner": 12,
    "n_layer": 2,
    "mem_len": 6,
    "clamp_len": 4,
    "layer_norm_epsilon": 1e-3,
}


def main(folder, changes="{}"):
    config = CONFIG | json.loads(changes)
    saving = config.pop("saving", {})
    torch.manual_seed(0)
    model = TransfoXLLMHeadModel(TransfoXLConfig(**config)).eval()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.5)
    model.save_pretrained(folder, **saving)

    tokens, memory, parts = torch.randint(30, (2, TGT_LEN * SEGMENTS)), None, []
    for segment in tokens.split(TGT_LEN, 1):
        output = model(segment, mems=memory)
        memory = output.mems
        parts.append(output.logits.detach())
    np.savez(Path(folder, "expected.npz"), tokens=tokens.numpy(), log_probs=torch.cat(parts, 1).numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
