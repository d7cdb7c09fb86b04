"""Operators that libraries call on an accelerator only, and for which torch therefore has no CPU kernel."""

import torch

_library = torch.library.Library("aten", "IMPL")


def _with_bias(gates: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _with_bias(from_input, input_bias) + _with_bias(from_hidden, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    new, old = _with_bias(from_input, input_bias).chunk(3, 1), _with_bias(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return candidate + keep * (hidden - candidate), keep


def _histc(values, bins=100, min=0, max=0):
    """The CPU's takes no integers."""
    return torch.histc(values.double(), bins, min, max, out=values.new_empty(bins, dtype=torch.float64)).to(
        values.dtype
    )


def register() -> None:
    # Above autograd, which then differentiates the operators that these are made of.
    for name, kernel in {
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_gru_cell": _gru_cell,
        "histc": _histc,
    }.items():
        _library.impl(name, kernel, "AutogradPrivateUse1")
    _library.impl("histc", _histc, "PrivateUse1", allow_override=True)
    _library.impl("_efficientzerotensor", torch.zeros, "PrivateUse1")  # Forward-mode derivatives ask for it.
