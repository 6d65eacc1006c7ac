"""Learn about a module by running it on made-up rows."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unalike.core.errors import InputError, quoted, said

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
    """Three rows in [0, 1). Stored runs refer to them, so they come from no generator."""
    steps = torch.arange(1, _ROWS * math.prod(shape) + 1, dtype=torch.float64)
    return (steps * steps % 1009 / 1009).view(_ROWS, *shape).to(dtype)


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
            f"{said(error)}. Give it that input size; a function "
            "that builds a model can ask for `shape` or `inputs`, and `outputs`."
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
    _check_output(name, output)
    convolves = any(not isinstance(layer, nn.Linear) for layer, _ in ran)
    return Probe(output, ran[-1][0] if ran else None, sum(cost for _, cost in ran), convolves)


def rehearse(name: str, module: nn.Module, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """Run `module` in training mode on other tensors than its own, as training will."""
    own = dict(module.named_parameters()) | dict(module.named_buffers())
    lent = {key: t.detach().clone().requires_grad_(t.requires_grad) for key, t in own.items()}
    try:
        with torch.enable_grad():
            output = torch.func.functional_call(module.train(), lent, made_up(shape, dtype))
    except Exception as error:
        raise InputError(
            f"The model {quoted(name)} fails in training mode on {_ROWS} rows: "
            f"{said(error)}. Mend its forward."
        ) from error
    _check_output(name, output)
    known, seen, waiting = set(map(id, lent.values())), set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [parent for parent, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) and id(leaf) not in known:
            raise InputError(
                f"The model {quoted(name)} reaches a parameter of shape {tuple(leaf.shape)} "
                "through a plain list, dict or closure, where it would never train. Hold it in an "
                "attribute, an nn.ModuleList or an nn.ParameterList, and use it from there."
            )


def _check_output(name: str, output: object) -> None:
    if not isinstance(output, Tensor) or output.shape[:1] != (_ROWS,):
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(
            f"The model {quoted(name)} returned {found} for {_ROWS} rows. "
            "Make its forward return one tensor, with an entry for each row."
        )
