"""How the server applies the clients' mean update."""

import math
from dataclasses import dataclass

from unalike.core.messages import Message, Tensors


@dataclass(frozen=True)
class ServerStep:
    """Clip the update's norm, add momentum, scale by `lr`. The defaults are a plain average."""

    lr: float = 1.0
    momentum: float = 0.0
    clip: float | None = None

    def apply(self, state: Message, update: Tensors) -> Message:
        """The entries of the server's state that `update` changes."""
        changed: Message = {}
        if self.clip is not None:
            norm = math.sqrt(sum(float(step.square().sum()) for step in update.values()))
            if norm > self.clip:
                update = {name: step * (self.clip / norm) for name, step in update.items()}
        if self.momentum:
            old = state.get("velocity", {})
            update = changed["velocity"] = {
                name: step.add(old[name], alpha=self.momentum) if name in old else step
                for name, step in update.items()
            }
        model = state["model"]
        moved = {name: model[name].add(step, alpha=self.lr) for name, step in update.items()}
        return changed | {"model": model | moved}
