import math

import torch
from torch import Tensor

from unalike.core.parts import layers
from unalike.core.types import Federation, Member, Message, Tensors
from unalike.core.vectors import prefixed, squared_norm, within
from unalike.methods.base import Positive, method
from unalike.methods.base.tailoring import Replies, Tailoring

_EMBEDDING, _HIDDEN = 8, 16


@method("pfedla")
class PFedLa(Tailoring):
    """A hypernetwork for each client weighs the others' models, layer by layer (Ma et al., 2022).

    Sends: its model's update, which the server sees apart. Keeps: its norm statistics, as the
    server holds its model.

    The weights come from a softmax. A hypernetwork's step has the length `hyper_lr`, since its
    gradient's size varies by orders of magnitude between models.
    The paper could not be opened to check this against.
    """

    hyper_lr: Positive = 0.1

    weighs = False

    def init(self, federation: Federation) -> Message:
        each, count = super().init(federation)["each"], len(federation.members)
        depth = len(layers(federation.layouts[0].names(self.shared)))
        hyper = {
            "embedding": federation.rng.normal(size=(count, _EMBEDDING)),
            "hidden": federation.rng.normal(0, _EMBEDDING**-0.5, (count, _HIDDEN, _EMBEDDING)),
            "output": torch.zeros(count, depth, count, _HIDDEN),
        }
        tensors = {name: torch.as_tensor(value).to(each["models"]) for name, value in hyper.items()}
        return {"each": each | prefixed("hyper", tensors)}

    def start(self, state: Message, member: Member) -> Tensor:
        hyper = {name: t[member.number] for name, t in within("hyper", state["each"]).items()}
        return mixed(hyper, state["each"]["models"], member.layout.take(self.shared))

    def tailor(self, state: Message, replies: Replies, federation: Federation) -> Tensors:
        hypers = {name: tensor.clone() for name, tensor in within("hyper", state["each"]).items()}
        for member, update in replies.updates.items():
            own = {name: t[member.number].clone().requires_grad_() for name, t in hypers.items()}
            with torch.enable_grad():
                start = mixed(own, state["each"]["models"], member.layout.take(self.shared))
            slopes = dict(zip(own, torch.autograd.grad(start, list(own.values()), update)))
            # While all models are equal, the gradient is only rounding.
            norm = math.sqrt(squared_norm(slopes))
            if norm > 1e-5 * update.norm() * start.detach().norm():
                for name, slope in slopes.items():
                    hypers[name][member.number] += self.hyper_lr / norm * slope
        return {"models": replies.trained} | prefixed("hyper", hypers)


def mixed(hyper: Tensors, models: Tensor, like: Tensors) -> Tensor:
    """The model that one client's hypernetwork puts together."""
    shares = (hyper["output"] @ (hyper["hidden"] @ hyper["embedding"]).relu()).softmax(1)
    layer_of = {name: i for i, names in enumerate(layers(like).values()) for name in names}
    names = sorted(like)
    columns = models.split([like[name].numel() for name in names], dim=1)
    return torch.cat([shares[layer_of[name]] @ own for name, own in zip(names, columns)])
