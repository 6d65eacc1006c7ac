"""How the server applies the clients' mean update."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from unalike.core.messages import Message, Tensors
from unalike.core.vectors import scaled, squared_norm

Optimizer = Literal["sgd", "adam", "yogi", "adagrad"]

# Adagrad's steps only shrink, so it starts higher, and it has no momentum in the paper.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 1.0, "momentum": 0.0},
    "adam": {"lr": 0.01, "momentum": 0.9},
    "yogi": {"lr": 0.01, "momentum": 0.9},
    "adagrad": {"lr": 0.03, "momentum": 0.0},
}


@dataclass(frozen=True)
class ServerStep:
    """Clip the update's norm, add momentum, scale by `lr`. The defaults are a plain average.

    The adaptive optimizers are those of Reddi et al. (2021), with `momentum` as their beta 1.
    """

    lr: float = 1.0
    momentum: float = 0.0
    clip: float | None = None
    optimizer: Optimizer = "sgd"
    beta2: float = 0.99
    tau: float = 1e-3

    def but(self, **changes: Any) -> Self:
        """A copy with other values. What was one optimizer's default becomes the other's."""
        old, new = _DEFAULTS[self.optimizer], _DEFAULTS[changes.get("optimizer", self.optimizer)]
        defaults = {key: new[key] for key in old if getattr(self, key) == old[key]}
        return replace(self, **defaults | changes)

    def apply(self, state: Message, update: Tensors) -> Message:
        """The entries of the server's state that `update` changes. It may leave names out."""
        changed: Message = {}
        if self.clip is not None and (norm := math.sqrt(squared_norm(update))) > self.clip:
            update = scaled(update, self.clip / norm)
        steps, adaptive = update, self.optimizer != "sgd"
        if self.momentum:
            old = state.get("velocity", {})
            fresh = scaled(update, 1 - self.momentum) if adaptive else update
            steps = {
                n: d.add(old[n], alpha=self.momentum) if n in old else d for n, d in fresh.items()
            }
            changed["velocity"] = old | steps
        if adaptive:
            old = state.get("variance", {})
            new = {name: self._variance(old.get(name), d.square()) for name, d in update.items()}
            steps = {name: step / (new[name].sqrt() + self.tau) for name, step in steps.items()}
            changed["variance"] = old | new
        model = state["model"]
        moved = {name: model[name].add(step, alpha=self.lr) for name, step in steps.items()}
        return changed | {"model": model | moved}

    def _variance(self, old: Tensor | None, square: Tensor) -> Tensor:
        old = torch.full_like(square, self.tau**2) if old is None else old
        if self.optimizer == "adagrad":
            return old + square
        if self.optimizer == "yogi":
            return old - (1 - self.beta2) * square * (old - square).sign()
        return old.lerp(square, 1 - self.beta2)
