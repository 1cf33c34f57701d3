"""Segment-level recurrence (section 3.2): reading a text one segment at a time, on top of memory."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from txl.config import Span, check_span
from txl.config.span import fed_span
from txl.errors import InputError
from txl.model.basics import Part
from txl.model.memory import State
from txl.model.transformer import MemTransformerLM
from txl.model.view import UNLIMITED, View


class Recurrence(Part):
    """Reads one segment. `memory` is all layers' states, end to end.

    No shape depends on the text. Memory always has M rows, of which a stream's position tells how many are real;
    the extended context is padded on the left, and a short segment on the right.
    """

    def __init__(self, model: MemTransformerLM, span: Span) -> None:
        super().__init__()
        architecture, first = model.architecture, model.layers[0]
        check_span(architecture, span)
        self.model, self.span, self.mem_len, self.ext_len = model, span, span.mem_len, span.ext_len
        self.fed = fed_span(architecture, span)
        self.rows = first.memory.size(span)
        self.starts = tuple(np.cumsum([0, *(len(layer.memory.empty(1, span)) for layer in model.layers)]).tolist())
        self.zero_memory = architecture.zero_memory and self.rows > 0
        if self.zero_memory and span.ext_len:
            raise InputError("zero_memory leaves no room for an extended context. Set ext_len to 0.")
        self.reach_1 = Tensor([self.rows + architecture.same_length_extra if span.same_length else UNLIMITED], ms.int32)
        self.positions_P = self.table(self.rows + span.window + 1)

    def table(self, count: int) -> Tensor:
        """The position scheme's table for the distances count - 1, ..., 0."""
        positions = self.model.layers[0].attention.attend.positions
        return Tensor(positions.table(np.minimum(np.arange(count)[::-1], positions.farthest(self.span.clamp_len))))

    def empty_memory(self, streams: int) -> State:
        return self.on_device(
            [array for layer in self.model.layers for array in layer.memory.empty(streams, self.span)]
        )

    def on_device(self, memory: list[np.ndarray]) -> State:
        return tuple(Tensor(array, self.model.layers[0].memory.state_type) for array in memory)

    def view(self, position_B: Tensor, length_B: Tensor, keys_B: Tensor | None, shared_key_1: Tensor | None) -> View:
        history_B = self.model.layers[0].memory.filled(position_B - self.ext_len, self.mem_len)
        view: View = {
            "position_B": position_B,
            "length_B": length_B,
            "ext_len": self.ext_len,
            "history_B": ops.maximum(history_B, self.rows) if self.zero_memory else history_B,
            "reach_1": self.reach_1,
            "positions_P": self.positions_P,
            "dropout_keys_B": keys_B,
            "shared_key_1": shared_key_1,
        }
        view["positions_P"] = self.model.layers[0].attention.attend.positions.begin_pass(self.positions_P, view)
        return view

    def construct(self, tokens_BQ: Tensor, memory: State, view: View) -> tuple[Tensor, State, tuple[Tensor, ...]]:
        """The segment's hidden states, [B, T, D], the next memory, and each layer's input."""
        layers, states = self.model.layers, self.by_layer(memory)
        recalled = [layers[n].memory.recall(states[n], view) for n in range(len(layers))]
        hidden_BQD, inputs = self.model(tokens_BQ, recalled, view)
        memory = ()
        for n in range(len(layers)):
            state = layers[n].memory.remember(states[n], ops.stop_gradient(inputs[n]), view)
            memory = memory + tuple([ops.stop_gradient(part) for part in state])  # a scheme may have weights
        return hidden_BQD[:, self.ext_len :] if self.ext_len else hidden_BQD, memory, inputs

    def by_layer(self, memory: State) -> tuple[State, ...]:
        return tuple([memory[self.starts[n] : self.starts[n + 1]] for n in range(len(self.starts) - 1)])
