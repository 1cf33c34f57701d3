"""A model for use outside txl: the portable graph as MINDIR or ONNX, or the weights as a MindSpore .ckpt."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from txl.config import Span
from txl.data.batches.streams import Stream, cut_segment
from txl.disk import building
from txl.errors import InputError, TxlError
from txl.extras import require
from txl.inference.reader import Inspector
from txl.inference.targets import new_file
from txl.model.recurrence import Recurrence
from txl.model.transformer import MemTransformerLM

FORMATS = (".mindir", ".onnx", ".ckpt")
INPUTS, OUTPUTS = ["tokens", "position", "length", "memory"], ["log_probs", "next_memory"]
TOLERANCE = 1e-3  # in a log-probability; rounding gives a hundredth of it, and a wrong operator far more

Runner = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


def check_target(name: str | Path) -> Path:
    """Refuse, before any work, a file that could not be made."""
    path = new_file(name)
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"The end of {path.name} chooses the format. Let it end in {', '.join(FORMATS)}.")
    if path.suffix.lower() == ".onnx":
        require("onnx", "onnx")
        require("onnxruntime", "onnx")
    return path


def export(model: MemTransformerLM, span: Span, streams: int, name: str | Path) -> float:
    """Write the file, once it has been read back and checked. Returns the largest difference found.

    MindSpore splits a large graph into several files; `name` is then a folder that holds them.
    """
    path = check_target(name)
    suffix = path.suffix.lower()
    with tempfile.TemporaryDirectory(prefix="txl-") as scratch:  # MindSpore refuses spaces and accents in a path
        file = Path(scratch, f"model{suffix}")
        if suffix == ".ckpt":
            error = _write_weights(model, file)
        else:
            portable = MemTransformerLM(state=model.weights.state(), **asdict(model.architecture))
            run = (_write_onnx if suffix == ".onnx" else _write_mindir)(Step(portable, span), streams, file)
            error = _largest_error(run, portable, span, streams)
        if not error <= TOLERANCE:
            raise TxlError(f"Read back, the export differs from the model by {error:.3g}, so nothing was written.")
        with building(path) as partial:
            if list(Path(scratch).iterdir()) == [file]:
                shutil.copyfile(file, partial)
            else:
                shutil.copytree(scratch, partial)
    return error


class Step(nn.Cell):
    """The exported graph: INPUTS -> OUTPUTS. With mem_len 0 it neither takes nor gives a memory."""

    def __init__(self, model: MemTransformerLM, span: Span) -> None:
        super().__init__(auto_prefix=False)
        self.recurrence, self.softmax, self.span = Recurrence(model, span), model.softmax, span

    def construct(
        self, tokens: Tensor, position: Tensor, length: Tensor, memory: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        if memory is None:
            return self.softmax.log_probs(self.recurrence(tokens, position, length, ())[0])
        by_layer = tuple([memory[n] for n in range(memory.shape[0])])
        hidden_BTD, by_layer = self.recurrence(tokens, position, length, by_layer)
        return self.softmax.log_probs(hidden_BTD), ops.stack(by_layer)

    def example(self, streams: int) -> list[Tensor]:
        shapes = (streams, self.span.window), (streams,), (streams,)
        numbers = [np.zeros(shape, np.int32) for shape in shapes]
        return [Tensor(array) for array in numbers + _empty_memory(self.recurrence.model, self.span, streams)]


def _empty_memory(model: MemTransformerLM, span: Span, streams: int) -> list[np.ndarray]:
    shape = (model.architecture.n_layer, streams, span.mem_len, model.architecture.d_model)
    return [np.zeros(shape, np.float32)] if span.mem_len else []


def _write_weights(model: MemTransformerLM, file: Path) -> float:
    state = model.weights.state()
    ms.save_checkpoint([{"name": name, "data": Tensor(value)} for name, value in state.items()], str(file))
    stored = ms.load_checkpoint(str(file))
    return float(np.max([np.abs(stored[name].asnumpy() - value).max() for name, value in state.items()]))


def _write_mindir(step: Step, streams: int, file: Path) -> Runner:
    ms.export(step, *step.example(streams), file_name=str(file), file_format="MINDIR")
    graph = nn.GraphCell(ms.load(str(next(file.parent.glob("*.mindir")))))

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = graph(*map(Tensor, inputs))
        return [output.asnumpy() for output in (outputs if step.span.mem_len else [outputs])]

    return run


def _write_onnx(step: Step, streams: int, file: Path) -> Runner:
    if not hasattr(ms, "onnx"):
        raise InputError(f"MindSpore {ms.__version__} lacks mindspore.onnx. Upgrade it, or export a .mindir.")
    example = step.example(streams)
    try:
        ms.onnx.export(step, *example, file_name=str(file), input_names=INPUTS[: len(example)])
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise TxlError(f"MindSpore could not write this model as ONNX ({cause}). Export a .mindir.") from error
    _name_outputs(file)
    onnxruntime = require("onnxruntime", "onnx")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only
    session = onnxruntime.InferenceSession(str(file), options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, dict(zip(INPUTS, inputs, strict=False)))


def _name_outputs(file: Path) -> None:
    """MindSpore's own `output_names` renames the outputs but not the nodes that make them."""
    onnx = require("onnx", "onnx")
    model = onnx.load(str(file), load_external_data=False)
    for output, name in zip(model.graph.output, OUTPUTS, strict=False):
        model.graph.node.append(onnx.helper.make_node("Identity", [output.name], [name]))
        output.name = name
    onnx.save(model, str(file))


def _largest_error(run: Runner, model: MemTransformerLM, span: Span, streams: int) -> float:
    """Over three segments of random ids, the last one short, against the cache that evaluation reads with."""
    size = 3 * span.tgt_len + (span.tgt_len == 1)
    ids = np.random.default_rng(0).integers(model.architecture.n_token, size=streams * size)
    texts = [Stream(row * size, (row + 1) * size) for row in range(streams)]
    memory, parts = _empty_memory(model, span, streams), []
    for position in range(0, size - 1, span.tgt_len):
        segment = cut_segment(ids, texts, span, position, span.tgt_len)
        log_probs_BTV, *memory = run([segment.tokens_BQ, segment.position_B, segment.length_B, *memory])
        parts.append(log_probs_BTV)
    inspector = Inspector(model, span)
    expected = np.stack([inspector.read(inspector.log_probs, ids[start : stop - 1]) for start, stop in texts])
    return float(np.abs(np.concatenate(parts, axis=1)[:, : size - 1] - expected).max())
