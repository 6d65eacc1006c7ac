"""A client's turn under privacy for records: its half runs without its rows, which DP-SGD holds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unalike.core.channels import Inbox, check_reply
from unalike.core.client import Client
from unalike.core.errors import InputError
from unalike.core.federation import Member
from unalike.core.messages import Message
from unalike.core.parts import Layout
from unalike.core.seeds import stream
from unalike.core.vectors import scalar
from unalike.engine.orders import SPENT, WEIGHT, Outcome
from unalike.engine.plan import Plan
from unalike.engine.recipes import refusal
from unalike.engine.replies import Turn
from unalike.experiment.uplink import Privacy
from unalike.models import generators
from unalike.training.private import PrivateTrainer, SealedClient, Terms, Unaccounted, rehearse
from unalike.training.rig import Rig
from unalike.uplink.privacy.purse import Purse, Spent

_CLIP = 1.0


def clip_of(privacy: Privacy) -> float:
    return _CLIP if privacy.clip is None else float(privacy.clip)


def purse_file(folder: Path, number: int) -> Path:
    return folder / f"{number}.json"


def outcome(
    turn: Turn,
    client: Client,
    message: Message,
    rig: Rig,
    half: Callable[[Client, Message], Message],
) -> Outcome:
    plan, privacy = turn.plan, turn.plan.experiment.uplink.privacy
    assert privacy is not None
    file = purse_file(Path(turn.order.purses), turn.seat.number)
    purse = Purse(file, privacy.epsilon, privacy.delta, used=turn.seat.version > 0)
    rounds = math.ceil(plan.rounds * plan.experiment.schedule.fraction)
    planned = passes(plan, turn.order.model, client.public)
    terms = Terms(privacy.epsilon, privacy.delta, clip_of(privacy), rounds, planned)
    try:
        trainer = PrivateTrainer(rig, client.x, client.y, purse, terms)
        # By a round's later questions, a part of it has been paid for.
        if turn.order.op == plan.method.ops[0] and not trainer.affords_round():
            raise Spent
        client = SealedClient.of(client, trainer)
        reply, uplink = half(client, message), turn.uplink(client.layout)
    except Spent:
        return Outcome(fault=SPENT, spent=purse.spent)
    except Unaccounted as error:
        reason = InputError(f'{error}. Use another method, or level = "client".')
        raise refusal(plan.experiment.method, reason) from None
    check_reply(reply, uplink.channels)
    # With a state, even under a method that keeps none, a client knows that it must have a purse.
    client.state["@purse"] = {"used": scalar(1)}
    if plan.weighting == "size":
        reply[WEIGHT] = {"score": scalar(trainer.rows)}
    return replace(turn.outcome(client, reply, uplink), spent=purse.spent, notices=client.notices)


@lru_cache(maxsize=8)
def passes(plan: Plan, model: str, public: Tensor | None) -> tuple[int | None, ...]:
    """The epochs of each noised `fit` of a round. Raises InputError if more would leave."""
    blueprint = plan.blueprint(model)
    rig = Rig(blueprint, plan.experiment.train, torch.device("cpu"), False)
    if rig.train.lr is None:
        rig = replace(rig, train=rig.train.model_copy(update={"lr": 0.01}))

    try:
        with generators.preserved():
            return rehearse(
                plan.method, rig, partial(first_questions, plan, blueprint.layout), public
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
        self, op: str, message_for: Callable[[Member], Message], to: Sequence[Member] | None = None
    ) -> Inbox:
        self.asked.append((op, message_for(self.members[0])))
        return Inbox()

    def at_server(self, op: str, message_for: Callable[[Member], Message]) -> Inbox:
        return Inbox()
