"""Runs an LSTM over sequences in which episodes begin, in one call of PyTorch's fused kernel.

That kernel cannot clear its state between two steps. So each episode gets one more row before it,
whose input closes the input gate and the forget gate. That sets the cell to 0, and so the output.
"""

import warnings

import torch
from torch import Tensor, nn

_CLOSED = -1e4  # A gate's sigmoid is exactly 0 there, and so is its slope.


def over_episodes(cell: nn.LSTMCell, inputs: Tensor, first: Tensor, state: Tensor) -> Tensor:
    """Return the outputs [T, B, size] that a loop over `cell` would give.

    `first` [T, B] marks the steps that begin an episode. `state` [B, 2 * size] precedes step 0.
    """
    (steps, columns, width), size = inputs.shape, cell.hidden_size
    # Multiplying by 0 would carry a NaN from an earlier fragment into the new episode.
    hidden, memory = (
        part[None].contiguous() for part in state.masked_fill(first[0, :, None], 0).chunk(2, -1)
    )
    inserted = torch.cat([torch.zeros_like(first[:1]), first[1:]]).cumsum(0)
    # On a GPU, reading the count would cost more than the rows that are too many.
    rows = steps + (int(inserted[-1].max()) if inputs.is_cpu and columns else steps - 1)
    times, places = (torch.arange(n, device=inputs.device) for n in (steps, columns))
    places = ((times[:, None] + inserted) * columns + places).flatten()

    clearing = nn.functional.pad(inputs.new_zeros(rows * columns, width), (0, 1), value=1.0)
    spread = clearing.index_copy(0, places, nn.functional.pad(inputs.flatten(0, 1), (0, 1)))
    # PyTorch orders the gates as input, forget, cell, output.
    closing = nn.functional.pad(inputs.new_full((2 * size, 1), _CLOSED), (0, 0, 0, 2 * size))
    weights = [torch.cat([cell.weight_ih, closing], 1), cell.weight_hh, cell.bias_ih, cell.bias_hh]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights")  # cuDNN copies these small ones.
        outputs, _, _ = torch.lstm(
            spread.unflatten(0, (rows, columns)),
            (hidden, memory),
            weights,
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=torch.is_grad_enabled(),
            bidirectional=False,
            batch_first=False,
        )
    picked: Tensor = outputs.flatten(0, 1).index_select(0, places)
    return picked.reshape(steps, columns, size)
