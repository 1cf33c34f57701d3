"""What the layers need to know of one pass besides the text: who sees whom, and from how far."""

from typing import TypedDict

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from txl.config.model_checks import check_span, is_learned, learns_places
from txl.config.span import Span
from txl.errors import InputError
from txl.model.shapes import Architecture

UNLIMITED = 2**30
HIDDEN_SCORE = -30000.0  # within float16's range, for chips that compute in it


class View(TypedDict):
    """Made once for each pass, and handed to every layer. A dict, because graph mode compiles no named tuple."""

    history_B: Tensor  # real positions before the first query; negative while the extended context is padding
    reach_1: Tensor  # a query sees distances below this
    blocked_1BQK: Tensor
    from_end_BQ: Tensor  # each row's distance from the window's last real token, for absolute positions
    positions_P: Tensor  # `encode_distances` of K, ..., 0; the cache has its own
    dropout_keys_B: Tensor | None
    cursor: Tensor | None  # the cache's slot for the first query
    lookup_QK: Tensor | None  # in the cache, where each pair's position score lies among the Q * P


class SpanReader(nn.Cell):
    """How far back a pass may look: the same for hidden-state memory and for the cache."""

    def __init__(self, architecture: Architecture, span: Span) -> None:
        super().__init__(auto_prefix=False)
        check_readable(architecture, span)
        self.mem_len, self.ext_len, self.reach = span.mem_len, span.ext_len, reach_of(architecture, span)
        self.zero_memory = architecture.zero_memory and span.mem_len > 0
        self.reach_1 = Tensor([self.reach], ms.int32)

    def history(self, position_B: Tensor) -> Tensor:
        history_B = ops.minimum(position_B - self.ext_len, self.mem_len)
        return ops.maximum(history_B, self.mem_len) if self.zero_memory else history_B


def check_readable(architecture: Architecture, span: Span) -> None:
    check_span(architecture, span)
    if architecture.zero_memory and span.mem_len and span.ext_len:
        raise InputError("zero_memory leaves no room for an extended context. Set ext_len to 0.")


def reach_of(architecture: Architecture, span: Span) -> int:
    return span.mem_len + architecture.same_length_extra if span.same_length else UNLIMITED


def farthest_distance(architecture: Architecture, span: Span) -> int:
    """Longer distances are encoded as this one."""
    if learns_places(architecture):
        return UNLIMITED
    clamp = span.clamp_len if span.clamp_len > 0 else UNLIMITED
    return min(clamp, architecture.table_rows) - 1 if is_learned(architecture) else clamp


def encode_distances(architecture: Architecture, span: Span, count: int) -> Tensor:
    """Distances count - 1, ..., 0, as sinusoids (section 3.3) or as rows of a learned table.

    Computed on the host, because float16 cannot count beyond 2048.
    """
    distances = np.minimum(np.arange(count)[::-1], farthest_distance(architecture, span))
    if is_learned(architecture):
        return Tensor((architecture.table_rows - 1 - distances).astype(np.int32))
    angles = np.outer(distances, 10000.0 ** (-np.arange(0, architecture.d_model, 2) / architecture.d_model))
    return Tensor(np.concatenate((np.sin(angles), np.cos(angles)), axis=1).astype(np.float32))


def blocked(distance_QK: Tensor, query_Q: Tensor, history_B: Tensor, reach: int) -> Tensor:
    """Hide the future, what precedes the text, and what is out of reach.

    Every row, padding too, sees itself: a softmax over nothing would give NaN, which a weight of 0 does not cancel.
    """
    farthest_BQ = ops.maximum(ops.minimum(history_B.reshape(-1, 1) + query_Q, reach - 1), 0)
    too_far_BQK = distance_QK > ops.expand_dims(farthest_BQ, 2)
    return ops.expand_dims(ops.logical_or(too_far_BQK, distance_QK < 0), 0)


def from_end(query_Q: Tensor, length_B: Tensor, ext_len: int) -> Tensor:
    return ops.maximum(length_B.reshape(-1, 1) + (ext_len - 1) - query_Q, 0)
