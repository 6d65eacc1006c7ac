"""A client's turn under privacy for records: its half runs without its rows, which DP-SGD holds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unalike.aggregation.privacy.budget import BudgetExhausted, PrivacyBudget
from unalike.config.uplink import Privacy
from unalike.core.channels import Inbox, check_reply
from unalike.core.client import Client
from unalike.core.errors import InputError
from unalike.core.federation import Member
from unalike.core.messages import Message
from unalike.core.parts import Layout
from unalike.core.seeds import stream
from unalike.core.vectors import scalar
from unalike.engine.batches import SPENT, WEIGHT, ClientOutcome
from unalike.engine.client.replies import ClientTurn
from unalike.engine.plan import Plan
from unalike.engine.recipes import refusal
from unalike.models import rng as generators
from unalike.training.fit_job import TrainContext
from unalike.training.private.dp_sgd import (
    PrivacyPlan,
    PrivateTrainer,
    SealedClient,
    Unaccounted,
    rehearse,
)

_CLIP = 1.0


def clip_of(privacy: Privacy) -> float:
    return _CLIP if privacy.clip is None else float(privacy.clip)


def budget_file(folder: Path, number: int) -> Path:
    return folder / f"{number}.json"


def outcome(
    turn: ClientTurn,
    client: Client,
    message: Message,
    context: TrainContext,
    half: Callable[[Client, Message], Message],
) -> ClientOutcome:
    plan, privacy = turn.plan, turn.plan.experiment.uplink.privacy
    assert privacy is not None
    file = budget_file(Path(turn.order.budgets), turn.seat.number)
    budget = PrivacyBudget(file, privacy.epsilon, privacy.delta, used=turn.seat.version > 0)
    rounds = math.ceil(plan.rounds * plan.experiment.schedule.fraction)
    planned = passes(plan, turn.order.model, client.public)
    terms = PrivacyPlan(privacy.epsilon, privacy.delta, clip_of(privacy), rounds, planned)
    try:
        trainer = PrivateTrainer(context, client.x, client.y, budget, terms)
        # By a round's later questions, a part of it has been paid for.
        if turn.order.op == plan.method.ops[0] and not trainer.affords_round():
            raise BudgetExhausted
        client = SealedClient.of(client, trainer)
        reply, uplink = half(client, message), turn.uplink(client.layout)
    except BudgetExhausted:
        return ClientOutcome(fault=SPENT, spent=budget.spent)
    except Unaccounted as error:
        reason = InputError(f'{error}. Use another method, or level = "client".')
        raise refusal(plan.experiment.method, reason) from None
    check_reply(reply, uplink.channels)
    # With a state, even under a method that keeps none, a client knows that it must have a purse.
    client.state["@purse"] = {"used": scalar(1)}
    if plan.weighting == "size":
        reply[WEIGHT] = {"score": scalar(trainer.rows)}
    return replace(turn.outcome(client, reply, uplink), spent=budget.spent, notices=client.notices)


@lru_cache(maxsize=8)
def passes(plan: Plan, model: str, public: Tensor | None) -> tuple[int | None, ...]:
    """The epochs of each noised `fit` of a round. Raises InputError if more would leave."""
    functional_model = plan.functional_model(model)
    context = TrainContext(functional_model, plan.experiment.train, torch.device("cpu"), False)
    if context.train.lr is None:
        context = replace(context, train=context.train.model_copy(update={"lr": 0.01}))

    try:
        with generators.preserved():
            return rehearse(
                plan.method,
                context,
                partial(first_questions, plan, functional_model.layout),
                public,
            )
    except InputError as error:
        raise refusal(plan.experiment.method, error) from None


def first_questions(plan: Plan, layout: Layout) -> list[tuple[str, Message]]:
    """Each op of round one with its message, for a client that is alone in the federation."""
    stage = _Stage([layout], [Member(0, "a client", 1, layout)])
    plan.method.round(stage, plan.method.init(stage))
    return stage.asked


@dataclass
class _Stage:
    """A `Federation` of one client, who notes each question and answers none."""

    layouts: Sequence[Layout]
    members: Sequence[Member]
    asked: list[tuple[str, Message]] = field(default_factory=list)
    round: int = 1
    weight: float = 1.0
    min_count: int = 1
    pools: Sequence[Member] = ()
    rng: np.random.Generator = field(default_factory=stream)

    @property
    def cohort(self) -> Sequence[Member]:
        return self.members

    def effort(self, member: Member) -> float:
        return 1.0

    def ask(
        self,
        op: str,
        message_for: Callable[[Member], Message],
        to: Sequence[Member] | None = None,
        additive: bool = False,
    ) -> Inbox:
        self.asked.append((op, message_for(self.members[0])))
        return Inbox()

    def at_server(self, op: str, message_for: Callable[[Member], Message]) -> Inbox:
        return Inbox()
