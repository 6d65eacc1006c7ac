"""One live module that serves every client of an architecture, bound to each one's tensors."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from unalike.core.messages import Tensors
from unalike.core.method import Model
from unalike.core.parts import Layout
from unalike.core.task import Task
from unalike.models.probe import Probe, made_up, probe
from unalike.models.wrapped import Wrapped

_Slot = tuple[dict[str, Any], str]


class FunctionalModel:
    """`models` are the client's own models inside `module`, with what probing them found."""

    def __init__(
        self,
        name: str,
        module: nn.Module,
        models: Mapping[nn.Module, Probe],
        task: Task,
        dtype: torch.dtype,
    ) -> None:
        self.module, self.task, self.dtype = module, task, dtype
        self.probe = probe(name, module, task.shape, dtype)
        self._slots: dict[str, list[_Slot]] = {}
        self._norms: dict[nn.Module, set[str]] = {}
        self._mode: object = None
        self._device = torch.device("cpu")
        self._copied: set[str] = set()
        self.own_code = False
        self.chain: list[nn.Module] | None = None
        self.channels_last = False
        self.scope: Callable[[], Any] = nullcontext
        """Every run of the module is inside this context."""
        self.layout = self._lay_out(name, models)

    @property
    def model(self) -> Model | None:
        """What the method built, if that is no module."""
        return self.module.model if isinstance(self.module, Wrapped) else None

    @property
    def normalises_batches(self) -> bool:
        return bool(self._norms)

    @property
    def has_base(self) -> bool:
        """Whether it computes with pretrained layers that are in no layout, and so in no run."""
        layers = (layer for layer in self.module.modules() if isinstance(layer, nn.Linear))
        return any("weight" in layer._non_persistent_buffers_set for layer in layers)

    def bind(self, weights: Mapping[str, Tensor]) -> None:
        """Make the module compute with these very tensors."""
        for name, tensor in weights.items():
            for holder, leaf in self._slots[name]:
                holder[leaf] = tensor

    def lend(self, weights: Tensors, device: torch.device) -> None:
        """Bind `weights` so that running the module cannot change them."""
        if device != self._device:
            for buffers in (module._buffers for module in self.module.modules()):
                buffers.update({n: b.to(device) for n, b in buffers.items() if b is not None})
            self._device = device
        self.bind({n: self.placed(w, device, n in self._copied) for n, w in weights.items()})

    def placed(self, tensor: Tensor, device: torch.device, copy: bool) -> Tensor:
        """`tensor` on `device`, laid out in memory as the module runs fastest."""
        if self.channels_last and tensor.dim() == 4:
            return tensor.to(device, copy=True, memory_format=torch.channels_last)
        return tensor.to(device, copy=copy)

    def bound(self, name: str) -> Tensor:
        """The tensor now in the module, which may have replaced a buffer as it ran."""
        holder, leaf = self._slots[name][0]
        return holder[leaf]

    def train(self, moving: Collection[str]) -> None:
        """Training mode, but for norm layers whose statistics are not among `moving`."""
        if self._mode != moving:
            self.module.train()
            for layer, statistics in self._norms.items():
                if statistics and statistics.isdisjoint(moving):
                    layer.training = False
            self._mode = moving

    def evaluate(self) -> None:
        if self._mode is not False:
            self.module.eval()
            self._mode = False

    def _lay_out(self, model: str, models: Mapping[nn.Module, Probe]) -> Layout:
        heads = dict(_heads(self.module, models))
        names: dict[int, str] = {}
        initial: Tensors = {}
        parameters, buffers, head, norms = set(), set(), set(), set()
        # Heads are named first, so that a tensor tied to one is the head's.
        for path, _, holder, leaf in _tensors(self.module):
            for actual, renamed in heads.items():
                if path.startswith(actual):
                    head.add(names.setdefault(id(holder[leaf]), renamed + path[len(actual) :]))
        for path, owner, holder, leaf in _tensors(self.module):
            tensor = holder[leaf]
            name = names.setdefault(id(tensor), f"{path}'" if path in head else path)
            initial[name] = tensor.detach()
            self._slots.setdefault(name, []).append((holder, leaf))
            statistics = self._norms.setdefault(owner, set()) if _is_norm(owner) else set()
            if _is_norm(owner) or isinstance(owner, nn.LayerNorm | nn.GroupNorm | nn.RMSNorm):
                norms.add(name)
            if holder is owner._buffers:
                self._copied.add(name)
                statistics.add(name)
                # A buffer that holds infinities is a mask, and not something to average.
                if not _frozen_norm(owner) and tensor.isfinite().all():
                    buffers.add(name)
            elif tensor.requires_grad:
                parameters.add(name)
        return Layout(
            model,
            self.task,
            self.dtype,
            _outline(self.module),
            initial,
            frozenset(parameters),
            frozenset(buffers),
            frozenset(head),
            frozenset(norms),
            next((_width(own, found) for own, found in models.items()), None),
            self._runs,
        )

    def _runs(self, weights: Tensors) -> bool:
        self.lend(self.layout.initial | weights, torch.device("cpu"))
        self.evaluate()
        try:
            with torch.no_grad(), self.scope():
                output = self.module(made_up(self.task.shape, self.dtype))
        except (IndexError, RuntimeError, ValueError):
            return False
        finally:
            self.lend(self.layout.initial, torch.device("cpu"))
        return output.shape == self.probe.output.shape


def _width(model: nn.Module, found: Probe) -> int | None:
    if not isinstance(found.head, nn.Linear) or found.head not in found.layers:
        return None
    own = set(map(id, found.head.parameters()))
    has_body = any(p.requires_grad and id(p) not in own for p in model.parameters())
    return found.head.in_features if has_body else None


def _outline(module: nn.Module) -> tuple[str, ...]:
    kinds = (type(inner).__name__ for inner in module.modules() if not inner._modules)
    return tuple(kind for kind in kinds if "Dropout" not in kind and kind != "Identity")


def _tensors(module: nn.Module) -> Iterator[tuple[str, nn.Module, dict[str, Any], str]]:
    """Each place that `state_dict` would save: its path, its owner, and where that holds it."""
    for path, owner in module.named_modules():
        holders: tuple[dict[str, Any], ...] = (owner._parameters, owner._buffers)
        for holder in holders:
            for leaf, tensor in holder.items():
                if tensor is not None and leaf not in owner._non_persistent_buffers_set:
                    yield _prefix(path) + leaf, owner, holder, leaf


def _heads(module: nn.Module, models: Mapping[nn.Module, Probe]) -> Iterator[tuple[str, str]]:
    """For each model, its output layer's prefix, and the prefix that the layout gives it."""
    paths = {inner: path for path, inner in module.named_modules()}
    for model, found in models.items():
        if found.head is not None and model in paths:
            yield _prefix(paths[found.head]), _prefix(paths[model]) + "head."


def _prefix(path: str) -> str:
    return f"{path}." if path else ""


def _is_norm(module: nn.Module) -> bool:
    return hasattr(module, "track_running_stats")


def _frozen_norm(module: nn.Module) -> bool:
    own = list(module.parameters(recurse=False))
    return _is_norm(module) and bool(own) and not any(p.requires_grad for p in own)
