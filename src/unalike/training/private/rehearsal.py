"""Run a method's client half on made-up rows, to learn whether DP-SGD can serve it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from unalike.core.client import Client
from unalike.core.errors import InputError, quoted, said
from unalike.core.messages import Message, Tensors
from unalike.core.method import Method
from unalike.core.phase import FitResult, Phase
from unalike.core.seeds import stream
from unalike.models import rng
from unalike.training.fit_job import TrainContext
from unalike.training.optimizer import Optimizer
from unalike.training.private.gradients import RowGradients
from unalike.training.private.sealed_client import (
    READS_ROWS,
    SealedClient,
    Unaccounted,
    refuse_unaccounted,
    sealed,
)
from unalike.training.trainer import StackingTrainer

_ROWS = 5
_TOLERANCE = 1e-2
"""Of a gradient's norm. GPUs round convolutions to a thousandth, and differently by batch size."""


def rehearse(
    method: Method,
    context: TrainContext,
    messages_for: Callable[[], Sequence[tuple[str, Message]]],
    public: Tensor | None,
) -> tuple[int | None, ...]:
    """`Terms.passes`, from the longer of two rounds. `messages_for` gives one round's questions.

    Raises InputError, with a clause and a remedy, if method or model cannot train privately.
    """
    functional_model, state, rounds = context.functional_model, Message(), []
    task, layout = functional_model.task, functional_model.layout
    try:
        with rng.preserved():
            for number in (1, 2):
                trainer = _Understudy(context)
                for op, message in messages_for():
                    key = ("rehearsal", number, op)
                    client = SealedClient(
                        "rehearsal", task, layout, sealed(), sealed(), state, key, trainer, public
                    )
                    method.client(op, client, message)
                    state = client.state
                rounds.append(tuple(trainer.passes))
    except Unaccounted as error:
        raise InputError(
            f"{error}, so record-level privacy cannot account for it. Use a method that only "
            'trains on its rows, such as "fedavg" or "fedper".'
        ) from None
    finally:
        functional_model.lend(layout.initial, context.device)
        functional_model.evaluate()
    return max(rounds, key=lambda own: sum(context.train.epochs if e is None else e for e in own))


class _Understudy:
    """Refuses what `PrivateTrainer` would. Of a private fit, it checks one step's gradients."""

    def __init__(self, context: TrainContext) -> None:
        self._context, self._plain = context, StackingTrainer(context, stacking=False)
        self.passes: list[int | None] = []

    @property
    def label_counts(self) -> Tensor:
        if not self._context.functional_model.task.classes:
            raise Unaccounted(READS_ROWS)
        return torch.ones(self._context.functional_model.task.classes)

    def compute(self, client: Client, phase: Phase, weights: Tensors) -> Tensor:
        if phase.rows is None:
            raise Unaccounted(READS_ROWS)
        return self._plain.compute(client, phase, weights)

    def fit(self, client: Client, phase: Phase) -> FitResult:
        refuse_unaccounted(phase)
        if phase.rows is not None:
            return self._plain.fit(client, phase)
        train, gradients = self._context.train, RowGradients(self._context, client, phase)
        optimizer = Optimizer(train, phase, gradients.parameters, stacked=False)
        if phase.epochs == 0 or not gradients.parameters:
            return FitResult(0, optimizer.lr, train.momentum, {}, {}, phase.given)
        self.passes.append(phase.epochs)
        model = quoted(client.layout.model)
        try:
            rows = self._checked(gradients, model)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(
                f"the gradient of each row cannot be taken in the model {model} ({said(error)}). "
                "Keep the rows as the first axis in every layer, or use another model."
            ) from error
        # A short step moves layers that start at zero, behind which a fault would stay hidden.
        length = max(float(rows.sum(0).norm()), 1) * max(optimizer.lr, 1)
        parameters = list(gradients.parameters.values())
        parts = (rows.sum(0) / length).split([parameter.numel() for parameter in parameters])
        optimizer.step([part.view(like.shape).to(like) for part, like in zip(parts, parameters)])
        trained, raw, steered = (
            {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
            for tensors in (gradients.parameters, optimizer.raw, optimizer.steered)
        )
        client.load(trained)
        return FitResult(1, optimizer.lr, train.momentum, raw, steered, phase.given)

    def _checked(self, gradients: RowGradients, model: str) -> Tensor:
        """The gradients of made-up rows, as (rows, values), if each is that row's alone."""
        functional_model, (x, y), (other_x, other_y) = (
            self._context.functional_model,
            *map(self._made_up, (0, 1)),
        )
        other_x[0], other_y[0] = x[0], y[0]

        def taken(way: Callable[..., list[Tensor]], *rows: Tensor, seed: int = 0) -> Tensor:
            rng.seed(seed, functional_model.own_code)
            if self._context.device.type == "cuda":
                torch.cuda.manual_seed_all(seed)
            return torch.cat([each.reshape(len(each), -1) for each in way(*rows)], dim=1)

        gradients.ready()
        pairs, way = [], gradients.together if gradients.batched else gradients.summed
        found = taken(way, x, y)
        if gradients.batched:
            pairs.append((found[:1], taken(way, other_x, other_y)[:1]))
        if not _close(found, taken(way, x, y, seed=1)):
            # A row gets another dropout mask alone than in a batch, so the rest is without any.
            functional_model.evaluate()
            found = taken(way, x, y)
        alone = torch.cat([taken(gradients.summed, *row) for row in zip(x.split(1), y.split(1))])
        pairs.append((found, alone if gradients.batched else alone.sum(0, keepdim=True)))
        if not all(_close(*pair) for pair in pairs):
            raise InputError(
                f"in the model {model}, a row's gradient in a batch is not the one that it has "
                "alone, so clipping would not bound its effect. Let neither the loss nor the model "
                "mix rows, and use each parameter only by calling its layer."
            )
        return alone

    def _made_up(self, number: int) -> tuple[Tensor, Tensor]:
        task, dtype = self._context.functional_model.task, self._context.functional_model.dtype
        draw = stream("rehearsal", number)
        # In [0, 1), like the rows that every model has been probed with.
        x = torch.from_numpy(draw.random((_ROWS, *task.shape))).to(dtype)
        if task.classes:
            return x, torch.arange(_ROWS) * (1 + number) % task.classes
        return x, torch.from_numpy(draw.normal(size=_ROWS)).to(dtype)


def _close(ours: Tensor, theirs: Tensor) -> bool:
    return bool(((ours - theirs).norm(dim=1) <= _TOLERANCE * theirs.norm(dim=1) + 1e-9).all())
