"""The clients' side of a simulation: it holds their rows, and runs their halves."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unalike.config.experiment import Experiment
from unalike.core.channels import Channel, check_reply
from unalike.core.client import Client
from unalike.core.messages import Message, decode, encode, finite
from unalike.core.metrics import Array, Metric, validation_sums
from unalike.core.phase import task_scores
from unalike.core.registry import reads_own_values
from unalike.core.seeds import derive
from unalike.core.vectors import scalar
from unalike.data.encoding.encoding import Encoding
from unalike.data.own_values import with_own_values
from unalike.data.rows import Rows
from unalike.disclosure.minimums import fewest_to_send
from unalike.engine.batches import (
    DELIVER,
    GLIMPSE,
    NO_ROWS_YET,
    NOT_FINITE,
    PERIODS,
    WEIGHT,
    ClientBatch,
    ClientOutcome,
    ClientRef,
    is_the_methods,
)
from unalike.engine.client import periods, record_privacy
from unalike.engine.client.replay_memory import alarms
from unalike.engine.client.replies import ClientTurn
from unalike.engine.client.row_selection import RowSelector
from unalike.engine.plan import Plan
from unalike.engine.server import diagnostics
from unalike.engine.storage import models
from unalike.models import rng
from unalike.training import inference
from unalike.training.fit_job import TrainContext
from unalike.training.trainer import StackingTrainer

VALIDATION = Channel({"sums": torch.zeros(4, dtype=torch.float64)}, reduce="sum")
"""Rows, loss times rows, rows that have a score, and score times rows."""
IMPROVED = {"improved": Channel({"clients": torch.tensor(0)}, reduce="sum")}
"""Beside masked validation sums, a 1 from each site whose own loss is its lowest so far."""


class ClientRuntime:
    """It is also the inline executor. Every process of a run has an equal host."""

    def __init__(self, rows: Rows, encoding: Encoding, objects: Mapping[str, Any]) -> None:
        self.rows, self.encoding, self.objects = rows, encoding, objects
        self.place = 0
        self._plan: tuple[str, Plan] | None = None
        self._shares: tuple[Plan, RowSelector] | None = None

    def plan(self, settings: str) -> Plan:
        if self._plan is None or self._plan[0] != settings:
            experiment = Experiment.model_validate(json.loads(settings))
            self._plan = settings, Plan(experiment, self.encoding.task, self.objects, tuned=True)
        return self._plan[1]

    def shares(self, plan: Plan) -> RowSelector:
        if self._shares is None or self._shares[0] is not plan:
            self._shares = plan, RowSelector(self.rows, plan)
        return self._shares[1]

    def map(
        self, orders: Iterable[ClientBatch], count: int
    ) -> Iterator[tuple[ClientBatch, list[ClientOutcome]]]:
        return ((order, self.run(order)) for order in orders)

    def close(self) -> None:
        self._plan = self._shares = None

    def run(self, order: ClientBatch) -> list[ClientOutcome]:
        plan = self.plan(order.settings)
        if self.rows.unshared and reads_own_values(plan.experiment.method.name):
            return self._run_with_own_values(plan, order)
        early = [self._is_early(plan, order, seat) for seat in order.seats]
        if not any(early):
            return self._run(plan, order)
        seats = [own for own, waits in zip(order.seats, early) if not waits]
        efforts = [own for own, waits in zip(order.efforts, early) if not waits]
        ran = iter(self._run(plan, replace(order, seats=seats, efforts=efforts)) if seats else ())
        return [ClientOutcome(fault=NO_ROWS_YET) if waits else next(ran) for waits in early]

    def _run_with_own_values(self, plan: Plan, order: ClientBatch) -> list[ClientOutcome]:
        def run(client: int | None, own: ClientBatch) -> list[ClientOutcome]:
            return ClientRuntime(
                *with_own_values(self.rows, self.encoding, client), self.objects
            ).run(own)

        if plan.needs_pool:
            return run(None, order)
        return [run(seat.number, replace(order, seats=[seat]))[0] for seat in order.seats]

    def _is_early(self, plan: Plan, order: ClientBatch, seat: ClientRef) -> bool:
        """Whether the question needs training rows, and the seat's first are still to come."""
        if plan.periods is None or not 0 <= seat.number < len(self.rows.names):
            return False
        span = self.rows.span(seat.number, "train", last=plan.period(order.round))
        return span.start == span.stop and (is_the_methods(order.op) or order.op == GLIMPSE)

    def only_receives(self, plan: Plan, round: int, number: int) -> bool:
        """Masks, or noise that the client adds itself, protect the few as they do the many."""
        uplink, rows = plan.experiment.uplink, self.rows
        if rows.min_count == 1 or uplink.secure or uplink.level == "record":
            return False
        if not 0 <= number < len(rows.names):
            return False
        period = self.shares(plan).latest(number, plan.period(round))
        span = rows.span(number, "train", period or 0, period)
        return rows.count_people(span) < fewest_to_send(rows.min_count)

    def _run(self, plan: Plan, order: ClientBatch) -> list[ClientOutcome]:
        functional_model, device = plan.functional_model(order.model), plan.device(self.place)
        context = TrainContext(
            functional_model, plan.experiment.train, device, plan.experiment.engine.mixed_precision
        )
        trainer, layout = StackingTrainer(context, order.stacked), functional_model.layout
        corrupt = self.shares(plan).corrupt
        turns = [
            ClientTurn(
                plan,
                order,
                seat,
                seat.name in corrupt,
                self.only_receives(plan, order.round, seat.number),
            )
            for seat in order.seats
        ]
        messages = [decode(message) for message in order.messages]
        received = [messages[seat.message] for seat in order.seats]
        clients = [self._client(turn, trainer) for turn in turns]

        def seeded(half: Callable[[Client, Message], Any], client: Client, message: Message) -> Any:
            rng.seed(derive(*client.key), functional_model.own_code and not order.stacked)
            return half(client, message)

        if is_the_methods(order.op):
            received = [turn.received(own, layout) for turn, own in zip(turns, received)]
            for client, effort in zip(clients, order.efforts):
                client.effort = effort
            half = partial(seeded, partial(plan.method.client, order.op))
            if plan.experiment.uplink.level == "record" and order.seats[0].number >= 0:
                return [
                    record_privacy.outcome(*own, context, half)
                    for own in zip(turns, clients, received)
                ]
            replies = trainer.run([partial(half, *pair) for pair in zip(clients, received)])
            outcomes = self._answers(plan, turns, clients, replies)
        else:
            trainer.run(
                [partial(seeded, plan.method.predictor, *own) for own in zip(clients, received)]
            )
            if order.op == GLIMPSE:
                outcomes = [self._glimpse(plan, order, *own) for own in zip(order.seats, clients)]
            elif order.op == DELIVER:
                outcomes = self._deliver(plan, order, clients, received)
            else:
                outcomes = self._validate(plan, order, clients, trainer)
        for outcome, client in zip(outcomes, clients):
            outcome.notices = client.notices
        return outcomes

    def _client(self, turn: ClientTurn, trainer: StackingTrainer) -> Client:
        plan, order, seat = turn.plan, turn.order, turn.seat
        period = self.shares(plan).latest(seat.number, plan.period(order.round))
        shares, number = self.shares(plan), len(self.rows.names) if order.pooled else seat.number
        x, y, public = shares.of(number, period)
        # A copy that is fine-tuned to be scored is fine-tuned the same way to be delivered.
        question: tuple[int | str, ...] = (order.op, order.tick)
        question = question if is_the_methods(order.op) else ("predict",)
        key = (plan.experiment.seed, seat.name.casefold(), order.round, *question)
        layout = plan.functional_model(order.model).layout
        context = self.shares(plan).context(seat.number, order.round)
        client = Client(
            seat.name, plan.task, layout, x, y, turn.state, key, trainer, public, context=context
        )
        client.small_classes = partial(shares.small_classes, number, period)
        if period is None:
            client.groups, client.owners = (
                partial(shares.groups, number),
                partial(shares.owners, number),
            )
        if plan.functional_model(order.model).model:
            client.cache = shares.caches[number]
        if plan.periods and period is not None and seat.number >= 0:
            round, count = order.round if is_the_methods(order.op) else None, len(self.rows.names)
            periods.arrive(client, plan.periods, period, round, 1 if seat.number < count else count)
        return client

    def _glimpse(
        self, plan: Plan, order: ClientBatch, seat: ClientRef, client: Client
    ) -> ClientOutcome:
        period = self.shares(plan).latest(seat.number, plan.period(order.round))
        span = self.rows.span(seat.number, "train", period or 0, period)
        return _plain(diagnostics.glimpse(plan.method, client, self.rows, span))

    def _answers(
        self, plan: Plan, turns: list[ClientTurn], clients: list[Client], replies: list[Message]
    ) -> list[ClientOutcome]:
        uplink, outcomes = turns[0].uplink(clients[0].layout), []
        for turn, client, reply in zip(turns, clients, replies):
            check_reply(reply, uplink.channels)
            if plan.weighting == "validation":
                reply[WEIGHT] = {"score": self._merit(plan, turn, client)}
            outcomes.append(turn.outcome(client, reply, uplink))
        return outcomes

    def _merit(self, plan: Plan, turn: ClientTurn, client: Client) -> torch.Tensor:
        """The score of the model that the client has just trained, as a weight."""
        rows, seat, period = None, turn.seat, plan.period(turn.order.round)
        if 0 <= seat.number < len(self.rows.names):
            span = self.rows.span(seat.number, "validation", period or 0, period)
            if self.rows.count_people(span) >= self.rows.min_count:
                rows = self.rows.x[span], self.rows.y[span]
        predicted = inference.predictions(client.compute(task_scores, rows=rows), self.encoding)
        y = inference.targets(client.y if rows is None else rows[1], self.encoding)
        score = plan.metric.score(predicted, y)
        # AUC on one class is undefined, and counts as chance.
        score = max(0.5 if score is None else score, 1e-9)
        return scalar(score if plan.metric.higher_is_better else 1 / score)

    def _validate(
        self, plan: Plan, order: ClientBatch, clients: list[Client], trainer: StackingTrainer
    ) -> list[ClientOutcome]:
        """On the rows that have arrived so far."""
        split = "test" if order.op == PERIODS else order.op.removeprefix("@")
        spans = [
            self.rows.span(s.number, split, last=plan.period(order.round)) for s in order.seats
        ]
        scores = trainer.outputs(clients, [self.rows.x[span] for span in spans])
        y = torch.cat([self.rows.y[span] for span in spans])
        # A label that no training row has is wrong under any model, and has no loss.
        known = y >= 0 if plan.task.classes else torch.ones(len(y), dtype=torch.bool)
        columns = (
            known.numpy(),
            plan.task.loss(scores, y * known).double().numpy(),
            inference.predictions(scores, self.encoding),
            inference.targets(y, self.encoding),
        )
        edges = accumulate((span.stop - span.start for span in spans), initial=0)
        each = [[column[a:b] for column in columns] for a, b in pairwise(edges)]
        if order.op != PERIODS:
            return [self._sums(plan.metric, span, *own) for span, own in zip(spans, each)]
        assert self.rows.periods is not None
        return [
            _plain(periods.scores(plan.metric, predicted, y, self.rows.periods[span]))
            for (_, _, predicted, y), span in zip(each, spans)
        ]

    def _sums(
        self, metric: Metric, span: slice, known: Array, losses: Array, predicted: Array, y: Array
    ) -> ClientOutcome:
        least, sums = self.rows.min_count, np.zeros(4)
        if least == 1 or self.rows.count_people(span, known) >= least:
            sums = validation_sums(metric, known, losses, predicted, y, all_rows=least > 1)
        return _plain({"validation": {"sums": torch.from_numpy(sums)}})

    def _deliver(
        self, plan: Plan, order: ClientBatch, clients: list[Client], received: list[Message]
    ) -> list[ClientOutcome]:
        """Store each client's model, and predict its held-out rows. No server sees this."""
        functional_model, device, outcomes = (
            plan.functional_model(order.model),
            plan.device(self.place),
            [],
        )
        for seat, client in zip(order.seats, clients):
            predicted = {"alarms": alarms(client.state)}
            for split in ("validation", "test"):
                x = self.rows.x[self.rows.span(seat.number, split)]
                scores = inference.exact_outputs(functional_model, client.weights, x, device)
                predicted[split] = torch.from_numpy(inference.predictions(scores, self.encoding))
            outcomes.append(ClientOutcome(encode({"predicted": predicted})))
        if order.models_folder is not None:
            names = plan.method.predicts_with(functional_model.layout)
            numbers = [seat.number for seat in order.seats]
            stored = models.write(Path(order.models_folder), names, numbers, clients, received)
            for outcome, entry in zip(outcomes, stored):
                outcome.stored = entry
        return outcomes


def _plain(reply: Message) -> ClientOutcome:
    return ClientOutcome(encode(reply)) if finite(reply) else ClientOutcome(fault=NOT_FINITE)
