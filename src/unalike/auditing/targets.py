"""What the inference attacks work on: a model, and rows that it did and did not see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unalike.core.messages import Tensors
from unalike.core.metrics import Array
from unalike.core.seeds import stream
from unalike.data.encoding.tensors import add_own_values
from unalike.data.rows import Rows
from unalike.engine.storage.state_store import read_file
from unalike.inference.stored import RunModels, StoredModel
from unalike.training import inference

FEWEST = 20
_MOST_PAIRS, _BINS = 10_000, 5
_CPU = torch.device("cpu")
_MOST_ROWS, _BATCH, _STEPS, _LR = 4096, 64, 200, 0.01


@dataclass(frozen=True)
class AttackTarget:
    """`load` gives a client's models by its name. The rows of `held_out` had no part in them."""

    name: str
    description: str
    load: Callable[[str], Sequence[StoredModel]]
    held_out: tuple[str, ...] = ("validation", "test")


def find_targets(models: RunModels, rows: Rows) -> list[AttackTarget]:
    """The models that clients predict with, and the part of them that was shared."""
    if "blends" in models.index:
        return [AttackTarget("personal", "the model that each client chose", models.load)]
    if not any("own" in entry for entry in models.clients.values()):
        return [AttackTarget("shared", "the shared model", models.load)]
    words = "each client's own model, with its personal tensors"
    personal, kinds = AttackTarget("personal", words, models.load), models.load_one_of_each()
    if rows.counts("validation").sum() < FEWEST or not all(map(_shared_tensors, kinds)):
        return [personal]
    whole = {own.entry["model"]: [replace(own, tensors=_complete(own, rows))] for own in kinds}
    words = "the shared tensors, with the rest fitted by the attacker on validation rows"

    def load(client: str) -> list[StoredModel]:
        return whole[models.clients[client]["model"]]

    return [AttackTarget("shared", words, load, ("test",)), personal]


def _shared_tensors(stored: StoredModel) -> Tensors:
    """Those that came from the server."""
    if "common" not in stored.entry:
        return {}
    common = read_file(stored.folder / Path(stored.entry["common"]).name)["common"]
    initial = stored.functional_model.layout.initial
    return {name: own for name, own in common.items() if not torch.equal(own, initial[name])}


def _complete(stored: StoredModel, rows: Rows) -> Tensors:
    """A whole model, as someone would make it who has the shared tensors and rows of their own."""
    model, shared = stored.functional_model, _shared_tensors(stored)
    layout, draw = model.layout, stream(stored.plan.experiment.seed, "audit", "completion")
    known = torch.from_numpy(draw.permutation(range(*rows.bounds[1, [0, -1]]))[:_MOST_ROWS])
    known = known[rows.y[known] >= 0] if model.task.classes else known
    free = {n: layout.initial[n].clone().requires_grad_() for n in layout.parameters - set(shared)}
    model.lend(layout.initial | shared, _CPU)
    model.bind(free)
    model.evaluate()
    if not (free and len(known)):
        return shared
    optimizer = torch.optim.Adam(list(free.values()), _LR)
    for _ in range(_STEPS):
        batch = known[draw.integers(len(known), size=_BATCH)]
        with torch.enable_grad(), model.scope():
            loss = model.task.loss(model.module(rows.x[batch]), rows.y[batch]).mean()
        if not loss.requires_grad:
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return shared | {name: own.detach() for name, own in free.items()}


@dataclass(frozen=True)
class MatchedRows:
    """Training rows, each with a held-out row of the same client and class, in random order.

    Without the pairing, an attack could score by telling clients or classes apart, and not members.
    """

    rows: Rows
    places: NDArray[np.int64]
    clients: NDArray[np.int64]
    classes: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.places)

    @property
    def x(self) -> Tensor:
        """As (pairs, 2, ...)."""
        return self.rows.x[torch.from_numpy(self.places)]

    def first(self, count: int) -> "MatchedRows":
        return MatchedRows(
            self.rows, self.places[:count], self.clients[:count], self.classes[:count]
        )

    def measure_fit(self, target: AttackTarget, x: Tensor) -> Array:
        """For inputs as (pairs, 2, versions, ...), each version's fit to its row's label."""
        places, found = self.places[:, :, None].repeat(x.shape[2], 2), np.empty(x.shape[:3])
        for number in np.unique(self.clients).tolist():
            own, blend = self.clients == number, target.load(self.rows.names[number])
            fit = _fit(blend, x[own].flatten(0, 2), self.rows, places[own].ravel())
            found[own] = fit.reshape(-1, *x.shape[1:3])
        return found


def match_rows(rows: Rows, held_out: Sequence[str], draw: np.random.Generator) -> MatchedRows:
    labels = rows.y.numpy()
    if rows.y.is_floating_point():
        labels = np.digitize(labels, np.quantile(labels, np.arange(1, _BINS) / _BINS))
    found = []
    for number in range(len(rows.names)):
        members, others = (
            draw.permutation(np.r_[tuple(rows.span(number, split) for split in splits)])
            for splits in (("train",), held_out)
        )
        for label in np.unique(labels[members]).tolist():
            alike = zip(members[labels[members] == label], others[labels[others] == label])
            found += [(*pair, number, label) for pair in alike]
    table = draw.permutation(np.array(found, dtype=np.int64).reshape(-1, 4))[:_MOST_PAIRS]
    return MatchedRows(rows, table[:, :2], table[:, 2], table[:, 3])


def _fit(blend: Sequence[StoredModel], x: Tensor, rows: Rows, places: NDArray[np.int64]) -> Array:
    """How well the blend fits each row: the log odds of its class, or minus its error."""
    y, outputs = rows.y[places], []
    for own in blend:
        inputs = add_own_values(x, own.shared_encoding, own.own_values, rows.unshared, places)
        outputs.append(
            inference.score_rows_exactly(own.functional_model, own.weights, inputs, _CPU)
        )
    scores = torch.stack([own.double() for own in outputs])
    shares = scores.new_tensor([own.share for own in blend]).view(-1, 1, 1)
    if blend[0].encoding.classes is None:
        return -((shares * scores).sum(0)[:, 0] - y).abs().nan_to_num().numpy()
    # Probabilities would round to 1 just where a model has learned rows by heart.
    logs, label = (scores.log_softmax(2) + shares.log()).logsumexp(0), y.unsqueeze(1)
    odds = logs.gather(1, label)[:, 0] - logs.scatter(1, label, -torch.inf).logsumexp(1)
    return odds.nan_to_num().clamp(-1e9, 1e9).numpy()
