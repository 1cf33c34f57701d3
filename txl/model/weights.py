"""A model's Parameters: their initial values, their ties, and the way to and from stored arrays."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from mindspore import Parameter, Tensor

from txl.errors import InputError
from txl.model.shapes import Architecture, Role, Stored

State = Mapping[str, np.ndarray]


class Piece(NamedTuple):
    """One Parameter, and where it lies in a stored tensor."""

    parameter: Parameter
    name: str
    rows: slice | int
    role: Role


class Weights:
    """Hands the Cells their Parameters by stored name.

    A Cell may take only some rows of a stored tensor (the queries of `qkv_net`, one cluster of a table).
    Those rows are a Parameter of their own, so the graph never slices a weight or pads its gradient.
    """

    def __init__(self, architecture: Architecture, state: State | None = None) -> None:
        self.architecture = architecture
        self.tensors = {tensor.name: tensor for tensor in architecture.tensors()}
        self._source = initial_state(architecture) if state is None else checked_state(architecture, state)
        self._pieces: dict[str, Piece] = {}

    def take(self, name: str, rows: slice | int = slice(None)) -> Parameter:
        """The Parameter for these rows. Tied names give the same one."""
        tensor = self.tensors[self.tensors[name].tied_to or name]
        label = f"{tensor.name}.{rows if isinstance(rows, int) else rows.start or 0}"
        if label not in self._pieces:
            parameter = Parameter(Tensor(np.ascontiguousarray(self._source[tensor.name][rows])), name=label)
            self._pieces[label] = Piece(parameter, tensor.name, rows, tensor.role)
        return self._pieces[label].parameter

    def close(self) -> None:
        """Free the source arrays, once every Cell has taken its share."""
        self._source = {}

    @property
    def pieces(self) -> list[Piece]:
        return list(self._pieces.values())

    def join(self, values: Sequence[np.ndarray], *, copy: bool = True) -> dict[str, np.ndarray]:
        """One array for each piece -> one for each stored tensor. Without `copy`, a whole piece is passed on itself."""
        shapes = self.architecture.shapes()
        state = {name: np.empty(shape, np.float32) for name, shape in shapes.items()}
        for piece, value in zip(self.pieces, values, strict=True):
            if not copy and value.shape == tuple(shapes[piece.name]):
                state[piece.name] = value
            else:
                state[piece.name][piece.rows] = value
        return state

    def split(self, state: State) -> list[np.ndarray]:
        """One array for each stored tensor -> one for each piece."""
        return [np.ascontiguousarray(state[piece.name][piece.rows]) for piece in self.pieces]

    def state(self, *, copy: bool = True) -> dict[str, np.ndarray]:
        """Without `copy` the arrays may be the Parameters' own memory, and hold only until the next step."""
        return self.join([piece.parameter.asnumpy() for piece in self.pieces], copy=copy)

    def load(self, state: State) -> None:
        for piece, value in zip(self.pieces, self.split(checked_state(self.architecture, state)), strict=True):
            piece.parameter.set_data(Tensor(value))


def buffer(name: str, shape: tuple[int, ...]) -> Parameter:
    """State that a graph writes in place: neither trained nor stored with the weights."""
    return Parameter(Tensor(np.zeros(shape, np.float32)), name=name, requires_grad=False)


def initial_state(architecture: Architecture) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(architecture.seed)
    return {tensor.name: _draw(tensor, architecture, rng) for tensor in architecture.tensors() if not tensor.tied_to}


def _draw(tensor: Stored, architecture: Architecture, rng: np.random.Generator) -> np.ndarray:
    if tensor.role == "bias":
        return np.zeros(tensor.shape, np.float32)
    if tensor.role == "projection":
        return architecture.proj_init_std * rng.standard_normal(tensor.shape, np.float32)
    if tensor.role == "gain":
        return 1 + architecture.init_std * rng.standard_normal(tensor.shape, np.float32)
    if architecture.init == "uniform":
        return architecture.init_range * (2 * rng.random(tensor.shape, np.float32) - 1)
    return architecture.init_std * rng.standard_normal(tensor.shape, np.float32)


def checked_state(architecture: Architecture, state: State) -> dict[str, np.ndarray]:
    """`state` as float32, each tensor once. A tied tensor may be given under any of its names."""
    tensors = {tensor.name: tensor for tensor in architecture.tensors()}
    checked: dict[str, np.ndarray] = {}
    for name in state:
        if name == "pos_emb.inv_freq":  # the paper's code stores this constant
            continue
        if name not in tensors:
            raise InputError(f"This model has no tensor {name}. Build it with the settings that the weights had.")
        value, first_name = np.asarray(state[name], np.float32), tensors[name].tied_to or name
        if value.shape != tensors[name].shape:
            raise InputError(f"{name} has shape {list(value.shape)}, and this model needs {list(tensors[name].shape)}.")
        if first_name in checked and not np.array_equal(checked[first_name], value):
            raise InputError(
                f"This model ties {name} to another tensor, which differs. Check tie_weight and tie_projs."
            )
        checked[first_name] = value
    missing = [name for name in architecture.shapes() if name not in checked]
    if missing:
        raise InputError(f"The weights lack {', '.join(missing)}. Build the model with the settings that they had.")
    return checked
