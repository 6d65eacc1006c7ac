"""Ridge or logistic regression on rows that are in one place, with a cross-validated penalty."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax
from torch import Tensor, nn

from unalike.core.client import Client
from unalike.core.messages import Tensors
from unalike.core.method import Model
from unalike.core.task import Task
from unalike.learners.folds import Array, folds

_PENALTIES = (1000.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.1)
# In standard deviations. Further out, one row would steer the fit, or get a wild prediction.
_FARTHEST = 5.0
# A client takes some thirty small fits, for which scikit-learn's checks cost more than the fitting.
_OPTIONS = {"maxiter": 200, "gtol": 1e-3}


class Linear(Model):
    def __init__(self, task: Task) -> None:
        self._shape = task.outputs, task.shape[0]

    @property
    def initial(self) -> Tensors:
        return {"weight": torch.zeros(self._shape), "bias": torch.zeros(self._shape[0])}

    def scores(self, tensors: Tensors, x: Tensor) -> Tensor:
        weight, bias = (tensors[name].to(x) for name in ("weight", "bias"))
        return nn.functional.linear(x.clamp(-_FARTHEST, _FARTHEST), weight, bias)

    def accepts(self, tensors: Tensors) -> bool:
        shapes = {name: own.shape for name, own in self.initial.items()}
        return {name: own.shape for name, own in tensors.items()} == shapes

    def traceable(self, tensors: Tensors) -> nn.Module:
        layer = nn.Linear(self._shape[1], self._shape[0])
        layer.load_state_dict(tensors)
        return nn.Sequential(nn.Hardtanh(-_FARTHEST, _FARTHEST), layer)


def fit_rows(client: Client, owners: Array | None = None) -> Tensors:
    """The tensors of `Linear`; or with each row's client in `owners`, what `for_client` takes."""
    task, y, inputs = client.task, client.y.numpy(), client.task.shape[0]
    clients = np.zeros(0, np.int64) if owners is None else np.unique(owners[owners >= 0])
    marks = np.zeros((len(y), 0)) if owners is None else 1.0 * (owners[:, None] == clients)
    x = np.hstack([client.x.numpy().clip(-_FARTHEST, _FARTHEST), marks])
    inside, best, least = folds(client.people(), client.rng), 0, np.inf
    paths = [_fit_path(task, x[train], y[train]) for train, _ in inside]
    for place, fits in enumerate(zip(*paths)):
        loss = sum(_loss(task, x[held], y[held], *fit) for (_, held), fit in zip(inside, fits))
        best, least = (place, loss) if loss < least else (best, least)
        if place > best + 1:
            break
    weight, bias = next(_fit_path(task, x, y, best))
    arrays = {"weight": weight[:, :inputs], "bias": bias, "offsets": weight[:, inputs:].T}
    found = {n: torch.tensor(own, dtype=client.x.dtype).contiguous() for n, own in arrays.items()}
    found["clients"] = torch.from_numpy(clients)
    return for_client(found, -1) if owners is None else found


def for_client(tensors: Tensors, number: int) -> Tensors:
    offset = tensors["offsets"][tensors["clients"] == number].sum(0)
    return {"weight": tensors["weight"], "bias": tensors["bias"] + offset}


def _fit_path(task: Task, x: Array, y: Array, first: int = 0) -> Iterator[tuple[Array, Array]]:
    """The weights and the bias under each penalty in turn."""
    if task.classes is None:
        centre, mean = x.mean(0), y.mean(dtype=np.float64)
        left, sizes, right = np.linalg.svd(x - centre, full_matrices=False)
        for penalty in _PENALTIES[first:]:
            weight = right.T @ (sizes / (sizes**2 + penalty) * (left.T @ (y - mean)))
            yield weight[None], np.array([mean - centre @ weight])
        return
    # Each class starts with half a row at the mean, so that one that is absent here stays finite.
    x = np.vstack([x, np.tile(x.mean(0), (task.classes, 1))])
    x = np.hstack([x, np.ones((len(x), 1))])
    truth = np.eye(task.classes)[np.concatenate([y, np.arange(task.classes)])]
    by_row = np.concatenate([np.ones(len(y)), np.full(task.classes, 0.5)])
    by_row = (by_row * (truth @ np.array(task.weights or np.ones(task.classes))))[:, None]
    fit, penalised = np.zeros((task.classes, x.shape[1])), np.arange(x.shape[1]) < x.shape[1] - 1

    def objective(flat: Array, penalty: float) -> tuple[float, Array]:
        own = flat.reshape(fit.shape)
        scores = x @ own.T
        scores -= scores.max(1, keepdims=True)
        logs = scores - np.log(np.exp(scores).sum(1, keepdims=True))
        loss = penalty * np.square(own * penalised).sum() / 2 - (by_row * truth * logs).sum()
        slope = (by_row * (np.exp(logs) - truth)).T @ x + penalty * own * penalised
        return loss / len(x), slope.ravel() / len(x)

    for penalty in _PENALTIES[first:]:
        found = minimize(objective, fit.ravel(), (penalty,), "L-BFGS-B", True, options=_OPTIONS)
        fit = found.x.reshape(fit.shape)
        yield fit[:, :-1], fit[:, -1]


def _loss(task: Task, x: Array, y: Array, weight: Array, bias: Array) -> float:
    scores = x @ weight.T + bias
    if task.classes is None:
        return float(np.square(scores[:, 0] - y).sum())
    losses = -log_softmax(scores, 1)[np.arange(len(y)), y]
    return float(losses @ np.take(task.weights or np.ones(task.classes), y))
