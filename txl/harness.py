"""txl as a model of EleutherAI's lm-evaluation-harness. It needs the extra `harness`.

python -m txl.harness --model txl --model_args ckpt_path=runs/tiny --tasks TASK

Importing this module registers the model `txl`. Its arguments are `txl.load`'s.
"""

import sys
from typing import Any

import txl
from txl.extras import require

if __name__ == "__main__":
    from txl.cli.main import guarded

    def evaluate() -> int:
        command = require("lm_eval.__main__", "harness")
        require("txl.harness", "harness")
        return command.cli_evaluate() or 0

    sys.exit(guarded(evaluate))

LM: Any = require("lm_eval.api.model", "harness").LM


@require("lm_eval.api.registry", "harness").register_model("txl")
class HarnessModel(LM):
    """Memory carries a text of any length, so nothing is cut into windows."""

    def __init__(self, ckpt_path: str, batch_size: int | str | None = None, **settings: Any) -> None:
        super().__init__()
        for name in ("device", "max_batch_size"):  # the harness passes its own defaults
            settings.pop(name, None)
        self.model = txl.load(
            ckpt_path, batch_size=None if str(batch_size).startswith("auto") else batch_size, **settings
        )

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        found = self.model.score_continuations([request.args for request in requests])
        return [(-continuation.loss, continuation.greedy) for continuation in found]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        found = self.model.score_continuations([("", request.args[0]) for request in requests])
        return [-continuation.loss for continuation in found]

    def generate_until(self, requests: list[Any]) -> list[str]:
        return [self._generate(request.args[0], **request.args[1]) for request in requests]

    def _generate(
        self, context: str, until: Any = (), max_gen_toks: int = 256, do_sample: bool | None = None, **sampling: Any
    ) -> str:
        if not (sampling.get("temperature") if do_sample is None else do_sample):
            sampling |= {"temperature": 0.0}
        return self.model.generate(context, sampling.pop("max_new_tokens", max_gen_toks), stop=until, **sampling)
