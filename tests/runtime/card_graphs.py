"""Compiles, on CPU, the graphs that a card would get, and writes them out as text.

python -m tests.runtime.card_graphs FOLDER DEVICE CHIP SETTINGS_AS_JSON
"""

import json
import os
import sys
from contextlib import ExitStack, suppress
from unittest import mock

import numpy as np

from txl.config import load_config
from txl.runtime import Ranks, Runtime, start

N_TOKEN = 20


def pretend(stack, runtime):
    """Answer, as the card would, the questions by which MindSpore's own Python chooses operators."""
    import mindspore as ms
    from mindspore.ops.operations import comm_ops

    def answer(value):
        return ms.ops.constexpr(lambda: value, reuse_result=False)

    real = ms.get_context
    for owner, name, stand_in in [
        (comm_ops, "get_rank", lambda group: runtime.ranks.rank),
        (comm_ops, "get_group_size", lambda group: runtime.ranks.size),
        (ms, "get_context", lambda key: runtime.device if key == "device_target" else real(key)),
        (ms.amp, "_ascend_target", answer(runtime.device == "Ascend")),
        (ms.amp, "_ascend_910a_target", answer(runtime.chip == "ascend910")),
    ]:
        stack.enter_context(mock.patch.object(owner, name, stand_in))


def main(folder, device, chip, settings):
    os.environ.update(MS_DEV_SAVE_GRAPHS="1", MS_DEV_SAVE_GRAPHS_PATH=folder, MS_DEV_DUMP_IR_PASSES="validate")
    config = load_config(json.loads(settings))
    start(load_config(device_target="CPU"))

    import mindspore as ms

    from tests.helpers import GivenIds
    from txl.callbacks.progress import Progress
    from txl.data.batches.feed import Feed
    from txl.inference.build import build_model
    from txl.inference.reader import Inspector, token_losses
    from txl.training.trainer import Trainer

    first = chip == "ascend910"
    runtime = Runtime(device=device, chip=chip, half_products=first, flags_overflow=first, ranks=Ranks(0, 2))
    ids = np.arange(400) % N_TOKEN
    model = build_model(config, N_TOKEN, runtime)
    token_losses(model, ids[:20].reshape(2, -1))
    inspector = Inspector(model, model.span)
    inspector.read(inspector.log_probs, ids[:3])

    os.environ["MS_DEV_PRECOMPILE_ONLY"] = "1"  # CPU has neither a cluster here nor the card's own operators
    with ExitStack() as stack:
        pretend(stack, runtime)
        trainer = Trainer(model, config, runtime, Feed(config, GivenIds(ids, N_TOKEN), 2), Progress(corpus=""))
        with suppress(TypeError):  # a step that is only compiled returns None; the test sees if it got that far
            trainer.step(*(ms.Tensor(column) for column in trainer.feed.chunks(0)[0].columns()))


if __name__ == "__main__":
    main(*sys.argv[1:])
