"""Learn about a module by running it on made-up rows."""

import math
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unalike.core.errors import InputError, quoted, said

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_ROWS = 3


@dataclass(frozen=True)
class Probe:
    """`layers` ran in that order, and `cost` is their multiplications for one row.

    In a user's model, the output depends on the parameters `feeding`, the nearest first.
    """

    output: Tensor
    layers: Sequence[nn.Module]
    head: nn.Module | None
    cost: int
    convolves: bool
    feeding: Sequence[nn.Parameter] = ()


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
            f"{said(error)}. {_remedy(error, dtype)}"
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
    _check_output(name, output)
    layers, cost = [layer for layer, _ in ran], sum(cost for _, cost in ran)
    convolves = any(not isinstance(layer, nn.Linear) for layer in layers)
    return Probe(output, layers, layers[-1] if layers else None, cost, convolves)


def rehearse(
    name: str, module: nn.Module, shape: tuple[int, ...], dtype: torch.dtype
) -> list[nn.Parameter]:
    """Run `module` in training mode on other tensors than its own, as training will.

    Returns the parameters that its output depends on, frozen or not, the nearest first.
    """
    _check_one_row(name, module, shape, dtype)
    output, originals = _trained_once(name, module, shape, dtype, thawed=False)
    for leaf in _leaves(output):
        if isinstance(leaf, nn.Parameter) and id(leaf) not in originals:
            raise InputError(
                f"The model {quoted(name)} reaches a parameter of shape {tuple(leaf.shape)} "
                "through a plain list, dict or closure, where it would never train. Hold it in an "
                "attribute, an nn.ModuleList or an nn.ParameterList, and use it from there."
            )
    if not all(parameter.requires_grad for parameter in module.parameters()):
        # A frozen part need not bear a gradient, as where it goes through NumPy.
        with suppress(InputError):
            output, originals = _trained_once(name, module, shape, dtype, thawed=True)
    return [originals[id(leaf)] for leaf in _leaves(output) if id(leaf) in originals]


def _trained_once(
    name: str, module: nn.Module, shape: tuple[int, ...], dtype: torch.dtype, thawed: bool
) -> tuple[Tensor, dict[int, nn.Parameter]]:
    """The output, and the parameter behind each stand-in for one that has a gradient, by its id."""
    lent = {key: buffer.detach().clone() for key, buffer in module.named_buffers()}
    originals, leaves = {}, []
    for key, own in module.named_parameters():
        lent[key] = own.detach().clone()
        if own.requires_grad or (thawed and own.is_floating_point()):
            originals[id(lent[key])] = own
            leaves.append(lent[key].requires_grad_())
    try:
        with torch.enable_grad():
            output = call_with(module.train(), lent, made_up(shape, dtype))
            _check_output(name, output)
            slopes: Sequence[Tensor | None] = ()
            if output.requires_grad and leaves and not thawed:
                slopes = torch.autograd.grad(output.sum(), leaves, allow_unused=True)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The model {quoted(name)} fails in training mode on {_ROWS} rows: "
            f"{said(error)}. Mend its forward."
        ) from error
    if any(slope is not None and slope.is_sparse for slope in slopes):
        raise InputError(
            f"The model {quoted(name)} has sparse gradients. Remove `sparse=True` from its forward."
        )
    return output, originals


def call_with(module: nn.Module, tensors: dict[str, Tensor], x: Tensor) -> Tensor:
    """`functional_call`, which by itself leaves its tensors in a layer that is used twice."""
    own = [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]
    try:
        output: Tensor = torch.func.functional_call(module, tensors, x)
        return output
    finally:
        for key, tensor in own:
            path, _, name = key.rpartition(".")
            if getattr(layer := module.get_submodule(path), name) is not tensor:
                setattr(layer, name, tensor)


def _leaves(output: Tensor) -> Iterator[Tensor]:
    """The tensors that `output` has a gradient for, breadth first."""
    seen, waiting = set(), deque([output.grad_fn])
    while waiting:
        if (node := waiting.popleft()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [parent for parent, _ in node.next_functions]
        if (leaf := getattr(node, "variable", None)) is not None:
            yield leaf


def _check_one_row(
    name: str, module: nn.Module, shape: tuple[int, ...], dtype: torch.dtype
) -> None:
    norms = (m for m in module.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    if all(norm.running_mean is not None for norm in norms):
        return
    try:
        with torch.no_grad():
            module.eval()(made_up(shape, dtype)[:1])
    except Exception as error:
        raise InputError(
            f"The model {quoted(name)} has a BatchNorm without running statistics, and cannot "
            f"score a single row ({said(error)}). Remove track_running_stats=False, or use "
            "nn.LayerNorm."
        ) from error


def _remedy(error: Exception, dtype: torch.dtype) -> str:
    """For a model that fails on made-up rows, by what torch says is wrong."""
    text, precision = str(error).casefold(), str(dtype).removeprefix("torch.")
    if re.search(r"indices|index tensor", text) and re.search(r"\b(long|int)", text):
        return (
            f"Rows arrive as {precision}, ids too: call `.long()` on those in its forward. Give "
            "ids as arrays, since a table's columns are standardised."
        )
    if re.search(r"dtype|scalar type|(input|weight|bias) type", text):
        return (
            f"Its rows and all its weights are given as {precision} (train.dtype): remove the "
            "casts from its forward. For bfloat16, set engine.mixed_precision = true."
        )
    if re.search(r"cuda|device", text):
        return "Remove the choice of a device from its forward: engine.device places it."
    if re.search(r"shape|size|dim|channel|element|expected", text):
        return (
            "Give it that input size; a function that builds a model can ask for `shape` or "
            "`inputs`, and `outputs`."
        )
    return "Mend its forward, which is given one tensor: a batch of rows."


def _check_output(name: str, output: object) -> None:
    if not isinstance(output, Tensor) or output.shape[:1] != (_ROWS,):
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(
            f"The model {quoted(name)} returned {found} for {_ROWS} rows. "
            "Make its forward return one tensor, with an entry for each row."
        )
