"""Learn about a module by running it on made-up rows."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unalike.core.errors import InputError, printable, quoted

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_ROWS = 3


@dataclass(frozen=True)
class Probe:
    """`head` is the last layer that ran. `cost` is the layers' multiplications for one row."""

    output: Tensor
    head: nn.Module | None
    cost: int
    convolves: bool


def made_up(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.rand(_ROWS, *shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def probe(name: str, module: nn.Module, shape: tuple[int, ...], dtype: torch.dtype) -> Probe:
    """Run `module` once, in evaluation mode. Raises InputError if it cannot take such rows."""
    ran: list[tuple[nn.Module, int]] = []

    def record(layer: nn.Module, inputs: object, output: Tensor) -> None:
        weight = layer.weight
        assert isinstance(weight, Tensor)
        ran.append((layer, output.numel() * weight[0].numel() // _ROWS))

    hooks = [m.register_forward_hook(record) for m in module.modules() if isinstance(m, _LAYERS)]
    try:
        with torch.no_grad():
            output = module.eval()(made_up(shape, dtype))
    except Exception as error:
        raise InputError(
            f"The model {quoted(name)} cannot take rows of shape {shape}: "
            f"{type(error).__name__}: {printable(str(error))}. Give it that input size; a function "
            "that builds a model can ask for `shape` or `inputs`, and `outputs`."
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
    if not isinstance(output, Tensor) or output.shape[:1] != (_ROWS,):
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(
            f"The model {quoted(name)} returned {found} for {_ROWS} rows. "
            "Make its forward return one tensor, with an entry for each row."
        )
    convolves = any(not isinstance(layer, nn.Linear) for layer, _ in ran)
    return Probe(output, ran[-1][0] if ran else None, sum(cost for _, cost in ran), convolves)
