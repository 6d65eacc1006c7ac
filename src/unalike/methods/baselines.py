"""What joining is set against: each client alone, and all rows pooled, by each kind of model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unalike.core.errors import InputError
from unalike.core.method import COLUMNS, POOLED_ROWS, Correction
from unalike.core.task import Task
from unalike.core.types import Channels, Client, Federation, Layout, Member, Message, Tensors
from unalike.methods import base
from unalike.methods.pfedes import pfedes

# Each takes an input of its own, so only the largest clients are told apart.
_MOST_CLIENTS = 200


@base.method("alone")
def alone() -> base.Method:
    """Each client trains its own model on its own rows: what joining has to beat.

    Sends: nothing. Keeps: the whole model.
    """
    return base.Averaging(personal=base.EVERYTHING, models_may_differ=True)


@base.method("alone-trees", base.Learner("lightgbm", rounds=1, own_values=True))
def alone_trees() -> base.Method:
    """Each client's own LightGBM, tuned by cross-validation: a part of `alone` on tables.

    Sends: nothing. Keeps: the whole model.
    """
    from unalike.learners.trees import forest, local  # LightGBM takes a while to import.

    return FitAlone(forest.Trees, local.fit_rows)


@base.method("alone-boosting", base.Learner("boosting", rounds=1, own_values=True))
def alone_boosting() -> base.Method:
    """The personal part of `trees`, with no shared forest: a part of `alone` on tables.

    Sends: nothing. Keeps: the whole model.
    """
    from unalike.learners.trees import forest, personal  # Numba takes a while to import.

    return FitAlone(forest.Trees, personal.fit_rows)


@base.method("alone-linear", base.Learner("ridge", rounds=1, own_values=True))
def alone_linear() -> base.Method:
    """Each client's own ridge or logistic regression: a part of `alone` on tables.

    Sends: nothing. Keeps: the whole model.
    """
    from unalike.learners import linear

    return FitAlone(linear.Linear, linear.fit_rows)


_unshared = partial(pfedes, share=False)
_unshared.__doc__ = """pFedES with nothing shared: a part of `alone` wherever `pfedes` is trained.

Sends: nothing. Keeps: the whole model.
"""
base.method("alone-pfedes")(_unshared)


@base.method("pooled")
class Pooled(base.Method):
    """One model for each architecture, trained on all clients' rows as if they could be pooled.

    Sends: its rows, so it runs in simulation only. Keeps: nothing.
    """

    models_may_differ = True
    weighs = False
    needs = (POOLED_ROWS,)
    reads_outcomes = True

    def with_correction(self, correction: Correction) -> base.Method:
        raise InputError(
            "it trains in one place, with no drift to correct. Remove method.correction."
        )

    def uploads(self, op: str, layout: Layout) -> Channels:
        return {"model": base.Channel(layout.take(base.EVERYTHING), reduce="each")}

    def round(self, federation: Federation, state: Message) -> Message:
        pools = federation.pools
        inbox = federation.ask("train", lambda pool: self.publish(state, pool), pools)
        models = inbox.each("model")
        return state | {pool.layout.key: models[pool.name] for pool in pools if pool.name in models}

    def client(self, op: str, client: Client, message: Message) -> Message:
        self.predictor(client, message)
        client.fit(base.Phase())
        return {"model": client.take(base.EVERYTHING)}

    def publish(self, state: Message, member: Member) -> Message:
        return {"model": state.get(member.layout.key, {})}


@base.method("pooled-trees", base.Learner("lightgbm", rounds=1, own_values=True))
def pooled_trees() -> base.Method:
    """LightGBM on all clients' rows, with the client as a column: a part of `pooled` on tables.

    Sends: its rows, so it runs in simulation only. Keeps: nothing.
    """
    from unalike.learners.trees import forest, local  # LightGBM takes a while to import.

    return FitPooled(forest.Trees, local.fit_rows, local.for_client)


@base.method("pooled-linear", base.Learner("ridge", rounds=1, own_values=True))
def pooled_linear() -> base.Method:
    """Ridge or logistic regression with the client as a column: a part of `pooled` on tables.

    Sends: its rows, so it runs in simulation only. Keeps: nothing.
    """
    from unalike.learners import linear

    return FitPooled(linear.Linear, linear.fit_rows, linear.for_client)


@dataclass(frozen=True)
class FitAlone(base.Method):
    """Fits a `Model` in one round. In a pool, `fit` is also given each row's client, or -1."""

    model: Callable[[Task], base.Model]
    fit: Callable[[Client, NDArray[Any] | None], Tensors]
    needs: tuple[base.Need, ...] = field(default=(COLUMNS,), kw_only=True)

    weighs = False
    reads_outcomes = True

    def build(self, make: base.Maker) -> base.Model:
        return self.model(make.task)

    def uploads(self, op: str, layout: Layout) -> Channels:
        return {}

    def round(self, federation: Federation, state: Message) -> Message:
        federation.ask("train", lambda member: {})
        return state

    def client(self, op: str, client: Client, message: Message) -> Message:
        client.state["weights"] = self.fit(client, None)
        return {}

    def welcome(self, state: Message, members: Sequence[Member]) -> Message:
        return {}


@dataclass(frozen=True)
class FitPooled(FitAlone):
    """On all clients' rows, with the client as a column. `for_client` fills that column in."""

    for_client: Callable[[Tensors, int], Tensors]
    needs: tuple[base.Need, ...] = field(default=(COLUMNS, POOLED_ROWS), kw_only=True)

    def uploads(self, op: str, layout: Layout) -> Channels:
        return {"model": base.Channel(None, "each")}

    def round(self, federation: Federation, state: Message) -> Message:
        models = federation.ask("train", lambda pool: {}, federation.pools).each("model")
        return {"model": next(iter(models.values()))} if models else state

    def client(self, op: str, client: Client, message: Message) -> Message:
        owners = client.owners()
        assert owners is not None
        largest = np.argsort(-np.bincount(owners), kind="stable")[:_MOST_CLIENTS]
        return {"model": self.fit(client, np.where(np.isin(owners, largest), owners, -1))}

    def publish(self, state: Message, member: Member) -> Message:
        return {"model": self.for_client(state["model"], member.number)} if state else {}
