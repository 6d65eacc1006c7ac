"""A client under privacy for records: its half runs without its rows, which DP-SGD holds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unalike.aggregation.privacy import BudgetExhausted, PrivacyBudget
from unalike.config.experiment import Privacy
from unalike.core.channels import Inbox, check_reply
from unalike.core.client import Client
from unalike.core.errors import InputError
from unalike.core.messages import Message
from unalike.core.method import Member
from unalike.core.parts import Layout
from unalike.core.seeds import stream
from unalike.core.vectors import scalar
from unalike.engine.client.replies import ReplyBuilder
from unalike.engine.plan import Plan
from unalike.engine.recipes import refusal
from unalike.engine.requests import SPENT, WEIGHT, ClientReply
from unalike.models import rng as generators
from unalike.training.fit_job import TrainContext
from unalike.training.private.dp_sgd import PrivacyPlan, PrivateTrainer
from unalike.training.private.rehearsal import rehearse
from unalike.training.private.sealed_client import SealedClient, Unaccounted

_CLIP = 1.0


def clip_of(privacy: Privacy) -> float:
    return _CLIP if privacy.clip is None else float(privacy.clip)


def budget_file(folder: Path, number: int) -> Path:
    return folder / f"{number}.json"


def answer(
    builder: ReplyBuilder,
    client: Client,
    message: Message,
    context: TrainContext,
    half: Callable[[Client, Message], Message],
) -> ClientReply:
    plan, request, privacy = builder.plan, builder.request, builder.plan.experiment.uplink.privacy
    assert privacy is not None
    file = budget_file(Path(request.budgets), request.number)
    budget = PrivacyBudget.open(file, privacy.epsilon, privacy.delta, used=request.version > 0)
    rounds = math.ceil(plan.rounds * plan.experiment.schedule.fraction)
    planned = passes(plan, request.model, client.public)
    terms = PrivacyPlan(privacy.epsilon, privacy.delta, clip_of(privacy), rounds, planned)
    try:
        trainer = PrivateTrainer(context, client.x, client.y, budget, terms)
        # By a round's later questions, a part of it has been paid for.
        if request.op == plan.method.ops[0] and not trainer.affords_round():
            raise BudgetExhausted
        client = SealedClient.of(client, trainer)
        reply, uplink = half(client, message), builder.uplink()
    except BudgetExhausted:
        return ClientReply(fault=SPENT, spent=budget.spent)
    except Unaccounted as error:
        reason = InputError(f'{error}. Use another method, or level = "client".')
        raise refusal(plan.experiment.method, reason) from None
    check_reply(reply, uplink.channels)
    # With a state, even if the method keeps none, a client knows that its budget file must exist.
    client.state["@purse"] = {"used": scalar(1)}
    if plan.weighting == "size":
        reply[WEIGHT] = {"score": scalar(trainer.rows)}
    return replace(builder.build(client, reply, uplink), spent=budget.spent, notices=client.notices)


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
    members = [Member(0, "a client", 1, layout)]
    federation = _SilentFederation([layout], members, members)
    plan.method.round(federation, plan.method.init(federation))
    return federation.asked


@dataclass
class _SilentFederation:
    """A `Federation` of one client, who notes each question and answers none."""

    layouts: Sequence[Layout]
    members: Sequence[Member]
    cohort: Sequence[Member]
    asked: list[tuple[str, Message]] = field(default_factory=list)
    round: int = 1
    weight: float = 1.0
    min_count: int = 1
    pools: Sequence[Member] = ()
    rng: np.random.Generator = field(default_factory=stream)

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
