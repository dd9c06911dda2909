"""Recurrent layers and their cells."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anabranch.engine.ops.aten.activations import relu, sigmoid
from anabranch.engine.ops.aten.declaring import aten, schema
from anabranch.engine.ops.aten.products import linear
from anabranch.engine.ops.aten.rules import Tensor, floating, is_integral

State = list[Tensor]  # The hidden state, and for an LSTM the cell state too.
# It gets the gates' shares from the input and from the hidden state, and the state.
Step = Callable[[Any, Tensor, Tensor, State], State]

_LAYER = "input hx params has_biases num_layers dropout train bidirectional batch_first"
_RECURRENT: dict[str, Any] = {"widen": True, "seconds_per_element": 5e-8}


def _lstm_step(xp: Any, from_input: Tensor, from_state: Tensor, state: State) -> State:
    gates, width = from_input + from_state, state[1].shape[-1]
    opened = sigmoid(xp, gates)
    cell = opened[..., width : 2 * width] * state[1]
    cell += opened[..., :width] * xp.tanh(gates[..., 2 * width : 3 * width])
    return [opened[..., 3 * width :] * xp.tanh(cell), cell]


def _gru_step(xp: Any, from_input: Tensor, from_state: Tensor, state: State) -> State:
    width = state[0].shape[-1]
    opened = sigmoid(xp, from_input[..., : 2 * width] + from_state[..., : 2 * width])
    reset, update = opened[..., :width], opened[..., width:]
    new = xp.tanh(from_input[..., 2 * width :] + reset * from_state[..., 2 * width :])
    return [new + update * (state[0] - new)]


def _run_direction(
    xp: Any, step: Step, x: Tensor, state: State, weights: list[Tensor], backwards: bool
) -> tuple[Tensor, State]:
    w_ih, w_hh, b_ih, b_hh, *projection = weights
    from_inputs = linear(xp, x, w_ih, b_ih)  # For all time steps in one product.
    outputs = xp.empty((len(x), *state[0].shape), x.dtype)
    for time in reversed(range(len(x))) if backwards else range(len(x)):
        state = step(xp, from_inputs[time], linear(xp, state[0], w_hh, b_hh), state)
        if projection:
            state[0] = linear(xp, state[0], *projection)
        outputs = outputs.astype(state[0].dtype, copy=False)  # tanh makes floats of integers.
        outputs[time] = state[0]
    return outputs, state


def _declare_recurrent(name: str, step: Step) -> None:
    def as_state(input: Tensor, hx: Any) -> State:
        if name in ("lstm", "gru") and is_integral(input.dtype):
            raise TypeError(f"{name} needs floats, got {input.dtype}")
        return list(hx) if name == "lstm" else [hx]

    @aten(f"{name}_cell", schema("input hx w_ih w_hh", b_ih=None, b_hh=None), **_RECURRENT)
    def cell(xp: Any, input: Tensor, hx: Any, *weights: Tensor) -> Any:
        (w_ih, w_hh, b_ih, b_hh), state = weights, as_state(input, hx)
        state = step(xp, linear(xp, input, w_ih, b_ih), linear(xp, state[0], w_hh, b_hh), state)
        return tuple(state) if len(state) > 1 else state[0]

    @aten(f"{name}.input", schema(_LAYER), **_RECURRENT)
    def layers(xp: Any, input: Tensor, hx: Any, params: list[Tensor], *settings: Any) -> Any:
        has_biases, num_layers, dropout, train, bidirectional, batch_first = settings
        if train and dropout and num_layers > 1:
            raise ValueError(f"{name} with dropout is for training: export the model in eval mode")
        directions = 1 + bidirectional
        each = len(params) // (num_layers * directions)
        x, finals = input.swapaxes(0, 1) if batch_first else input, []
        for layer in range(num_layers):
            outputs = []
            for direction in range(directions):
                unit = layer * directions + direction
                weights = list(params[unit * each : (unit + 1) * each])
                if not has_biases:
                    weights[2:2] = [None, None]
                state = [part[unit] for part in as_state(input, hx)]
                output, state = _run_direction(xp, step, x, state, weights, direction == 1)
                outputs.append(output)
                finals.append(state)
            x = xp.concatenate(outputs, -1) if bidirectional else outputs[0]
        return x.swapaxes(0, 1) if batch_first else x, *map(xp.stack, zip(*finals, strict=True))


_declare_recurrent("lstm", _lstm_step)
_declare_recurrent("gru", _gru_step)
_declare_recurrent("rnn_tanh", lambda xp, one, other, state: [xp.tanh(floating(one + other))])
_declare_recurrent("rnn_relu", lambda xp, one, other, state: [relu(xp, one + other)])
