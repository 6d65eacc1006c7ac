"""The client's side of every training: it holds the rows, and turns requests into replies.

A real site has one client's rows, and calls `handle`. A simulation has all clients' rows in each
of its processes, and calls `handle_batch`, so that small clients can train as one stack.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from unalike.config.experiment import Experiment
from unalike.core.channels import check_reply
from unalike.core.client import Client
from unalike.core.messages import Message, decode
from unalike.core.registry import reads_own_values
from unalike.core.seeds import derive
from unalike.data.encoding.encoding import Encoding
from unalike.data.encoding.tensors import with_own_values
from unalike.data.rows import Rows
from unalike.engine.client import periods, record_privacy
from unalike.engine.client.evaluation import Evaluator
from unalike.engine.client.replies import ReplyBuilder
from unalike.engine.client.row_selection import RowSelector
from unalike.engine.plan import Plan, make_plan
from unalike.engine.requests import (
    DIAGNOSE,
    NO_ROWS_YET,
    WEIGHT,
    Batch,
    ClientReply,
    ClientRequest,
    distinct_messages,
    is_the_methods,
)
from unalike.engine.storage import state_store
from unalike.models import rng
from unalike.training import stack
from unalike.training.fit_job import TrainContext
from unalike.training.trainer import StackingTrainer


def is_stacked(batch: Batch) -> bool:
    return len(batch) >= stack.FEWEST_CLIENTS


class ClientRuntime:
    """It is also the inline executor. A worker's `place` among the workers picks its device."""

    def __init__(self, rows: Rows, encoding: Encoding, objects: Mapping[str, Any]) -> None:
        self.rows, self.encoding, self.objects = rows, encoding, objects
        self.place = 0
        self._plan: tuple[str, Plan] | None = None
        self._selector: RowSelector | None = None

    def plan(self, settings: str) -> Plan:
        if self._plan is None or self._plan[0] != settings:
            experiment = Experiment.model_validate(json.loads(settings))
            self._plan = (
                settings,
                make_plan(experiment, self.encoding.task, self.objects, tuned=True),
            )
        return self._plan[1]

    def selector(self, plan: Plan) -> RowSelector:
        if self._selector is None or self._selector.plan is not plan:
            self._selector = RowSelector(self.rows, plan)
        return self._selector

    def map(
        self, batches: Iterable[Batch], count: int
    ) -> Iterator[tuple[Batch, list[ClientReply]]]:
        return ((batch, self.handle_batch(batch)) for batch in batches)

    def close(self) -> None:
        self._plan = self._selector = None

    def handle(self, request: ClientRequest) -> ClientReply:
        return self.handle_batch([request])[0]

    def handle_batch(self, batch: Batch) -> list[ClientReply]:
        plan = self.plan(batch[0].settings)
        if self.rows.unshared and reads_own_values(plan.experiment.method.name):
            return [self._with_own_values(plan, request).handle(request) for request in batch]
        early = [self._is_early(plan, request) for request in batch]
        ready = [request for request, waits in zip(batch, early) if not waits]
        replies = iter(self._run(plan, ready, is_stacked(batch)) if ready else ())
        return [ClientReply(fault=NO_ROWS_YET) if waits else next(replies) for waits in early]

    def _with_own_values(self, plan: Plan, request: ClientRequest) -> "ClientRuntime":
        client = None if plan.needs_pool else request.number
        return ClientRuntime(*with_own_values(self.rows, self.encoding, client), self.objects)

    def _is_early(self, plan: Plan, request: ClientRequest) -> bool:
        """Whether the question needs training rows, and the client's first are still to come."""
        if plan.periods is None or request.role != "client":
            return False
        span = self.rows.span(request.number, "train", last=plan.period(request.round))
        return span.start == span.stop and (is_the_methods(request.op) or request.op == DIAGNOSE)

    def _run(self, plan: Plan, batch: Batch, stacked: bool) -> list[ClientReply]:
        op, experiment, selector = batch[0].op, plan.experiment, self.selector(plan)
        model, device = plan.functional_model(batch[0].model), plan.device(self.place)
        context = TrainContext(model, experiment.train, device, experiment.engine.mixed_precision)
        trainer = StackingTrainer(context, stacked)
        evaluator = Evaluator(selector, self.encoding, trainer, device)
        builders = [
            ReplyBuilder(selector, own, state_store.read(own.folder, own.number, own.version))
            for own in batch
        ]
        clients = [self._client(builder, trainer) for builder in builders]
        encoded, indices = distinct_messages(batch)
        decoded = list(map(decode, encoded))
        messages = [decoded[index] for index in indices]

        def seeded(half: Callable[[Client, Message], Any], client: Client, message: Message) -> Any:
            rng.seed(derive(*client.key), model.own_code and not stacked)
            return half(client, message)

        if not is_the_methods(op):
            predictor = partial(seeded, plan.method.predictor)
            trainer.run([partial(predictor, *own) for own in zip(clients, messages)])
            replies = evaluator.answer(batch, clients, messages)
        else:
            half = partial(seeded, partial(plan.method.client, op))
            messages = [own.unpack(message) for own, message in zip(builders, messages)]
            if experiment.uplink.level == "record" and batch[0].role != "server":
                return [
                    record_privacy.answer(*own, context, half)
                    for own in zip(builders, clients, messages)
                ]
            sent = trainer.run([partial(half, *own) for own in zip(clients, messages)])
            uplink, replies = builders[0].uplink(), []
            for builder, client, message in zip(builders, clients, sent):
                check_reply(message, uplink.channels)
                if plan.weighting == "validation":
                    message[WEIGHT] = {"score": evaluator.weigh(builder.request, client)}
                replies.append(builder.build(client, message, uplink))
        for reply, client in zip(replies, clients):
            reply.notices = client.notices
        return replies

    def _client(self, builder: ReplyBuilder, trainer: StackingTrainer) -> Client:
        """All that the method's client half can reach."""
        selector, plan, request = builder.selector, builder.plan, builder.request
        model, trains = plan.functional_model(request.model), is_the_methods(request.op)
        # A copy that is fine-tuned to be scored is fine-tuned the same way to be delivered.
        question: list[int | str] = [request.op, request.tick] if trains else ["predict"]
        key = (plan.experiment.seed, request.name.casefold(), request.round, *question)
        make = partial(Client, request.name, plan.task, model.layout, effort=request.effort)
        if request.role == "server":
            x = selector.public
            assert x is not None, "the method does not declare that it needs PUBLIC_ROWS"
            return make(x, self.rows.y.new_zeros(len(x)), builder.state, key, trainer, x)
        number = request.number if request.role == "client" else None
        period = selector.latest_period(number, request.round)
        x, y = selector.select(number, period)
        context = selector.context(number, request.round)
        client = make(x, y, builder.state, key, trainer, selector.public, context=context)
        client.small_classes = partial(selector.small_classes, number, period)
        if period is None:
            client.groups = partial(selector.groups, number)
            client.owners = partial(selector.owners, number)
        elif plan.periods:
            stands_for = len(self.rows.names) if number is None else 1
            round = request.round if trains else None
            periods.arrive(client, plan.periods, period, round, stands_for)
        if model.model:
            client.cache = selector.caches[number, request.model]
        return client
