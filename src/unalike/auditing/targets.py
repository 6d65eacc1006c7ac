"""The models under attack: those that clients predict with, and the part that was shared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from unalike.core.messages import Tensors
from unalike.core.metrics import Array
from unalike.core.seeds import stream
from unalike.data.rows import Rows
from unalike.engine.plan import Plan
from unalike.engine.storage import models
from unalike.engine.storage.state_store import read_file
from unalike.models.functional import FunctionalModel
from unalike.training import inference

_CPU = torch.device("cpu")
_FEWEST_ROWS, _MOST_ROWS, _BATCH, _STEPS, _LR = 20, 4096, 64, 200, 0.01

Weighted = Sequence[tuple[float, FunctionalModel, Tensors]]


@dataclass(frozen=True)
class ModelPart:
    """One stored model of one client, with its share in that client's predictions."""

    share: float
    plan: Plan
    functional_model: FunctionalModel
    folder: Path
    entry: Mapping[str, str]

    def weights(self) -> Tensors:
        return self.functional_model.layout.initial | models.read(self.folder, self.entry)

    def shared(self) -> Tensors:
        """The tensors that came from the server."""
        if "common" not in self.entry:
            return {}
        common = read_file(self.folder / Path(self.entry["common"]).name)["common"]
        initial = self.functional_model.layout.initial
        return {name: own for name, own in common.items() if not torch.equal(own, initial[name])}


@dataclass(frozen=True)
class AttackTarget:
    """`model_of` takes a client's number. The rows of `held_out` splits had no part in it."""

    name: str
    description: str
    model_of: Callable[[int], Weighted]
    held_out: tuple[str, ...] = ("validation", "test")


def subjects(parts: Sequence[Sequence[ModelPart]], rows: Rows, blended: bool) -> list[AttackTarget]:
    """`parts` are by client number."""

    def stored(number: int) -> Weighted:
        return [(part.share, part.functional_model, part.weights()) for part in parts[number]]

    if blended:
        return [AttackTarget("personal", "the model that each client chose", stored)]
    if not any("own" in part.entry for (part,) in parts):
        return [AttackTarget("shared", "the shared model", stored)]
    personal = AttackTarget(
        "personal", "each client's own model, with its personal tensors", stored
    )
    kinds = {part.functional_model: part for (part,) in parts}
    if rows.counts("validation").sum() < _FEWEST_ROWS or not all(
        map(ModelPart.shared, kinds.values())
    ):
        return [personal]
    whole = {functional_model: _completed(part, rows) for functional_model, part in kinds.items()}
    words = "the shared tensors, with the rest fitted by the attacker on validation rows"

    def completed(number: int) -> Weighted:
        functional_model = parts[number][0].functional_model
        return [(1.0, functional_model, whole[functional_model])]

    return [AttackTarget("shared", words, completed, ("test",)), personal]


def fit_of(model: Weighted, x: Tensor, y: Tensor) -> Array:
    """How well the model fits each row: the log odds of its class, or minus its error."""
    scores = torch.stack([inference.exact_outputs(b, w, x, _CPU).double() for _, b, w in model])
    shares = scores.new_tensor([share for share, _, _ in model]).view(-1, 1, 1)
    if model[0][1].task.classes is None:
        return -((shares * scores).sum(0)[:, 0] - y).abs().nan_to_num().numpy()
    # Probabilities would round to 1 just where a model has learned rows by heart.
    logs, label = (scores.log_softmax(2) + shares.log()).logsumexp(0), y.unsqueeze(1)
    odds = logs.gather(1, label)[:, 0] - logs.scatter(1, label, -torch.inf).logsumexp(1)
    return odds.nan_to_num().clamp(-1e9, 1e9).numpy()


def _completed(part: ModelPart, rows: Rows) -> Tensors:
    """A whole model, as someone would make it who has the shared tensors and rows of their own."""
    functional_model, shared = part.functional_model, part.shared()
    layout, draw = functional_model.layout, stream(part.plan.experiment.seed, "audit", "completion")
    known = torch.from_numpy(draw.permutation(range(*rows.bounds[1, [0, -1]]))[:_MOST_ROWS])
    known = known[rows.y[known] >= 0] if functional_model.task.classes else known
    free = {n: layout.initial[n].clone().requires_grad_() for n in layout.parameters - set(shared)}
    functional_model.lend(layout.initial | shared, _CPU)
    functional_model.bind(free)
    functional_model.evaluate()
    if not (free and len(known)):
        return layout.initial | shared
    optimizer = torch.optim.Adam(list(free.values()), _LR)
    for _ in range(_STEPS):
        batch = known[draw.integers(len(known), size=_BATCH)]
        with torch.enable_grad(), functional_model.scope():
            loss = functional_model.task.loss(
                functional_model.module(rows.x[batch]), rows.y[batch]
            ).mean()
        if not loss.requires_grad:
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return layout.initial | shared | {name: own.detach() for name, own in free.items()}
