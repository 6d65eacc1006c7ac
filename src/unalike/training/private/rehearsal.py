"""Run a method's client half on made-up rows, to learn whether DP-SGD can serve it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from unalike.core.errors import InputError, quoted, said
from unalike.core.messages import Message
from unalike.core.method import Method
from unalike.core.seeds import stream
from unalike.models import rng
from unalike.training.fit_job import TrainContext
from unalike.training.optimizer import Optimizer
from unalike.training.private.gradients import RowGradients
from unalike.training.private.sealed_client import (
    SealedClient,
    SealedTrainer,
    Unaccounted,
    sealed,
)

_ROWS = 5
_TOLERANCE = 1e-2
"""Of a gradient's norm. GPUs round convolutions to a thousandth, and differently by batch size."""


def rehearse(
    method: Method,
    context: TrainContext,
    messages_for: Callable[[], Sequence[tuple[str, Message]]],
    public: Tensor | None,
) -> tuple[int | None, ...]:
    """`PrivacyPlan.passes`, from the longer of two rounds. `messages_for` asks one round.

    Raises InputError, with a clause and a remedy, if method or model cannot train privately.
    """
    model, state, rounds = context.functional_model, Message(), []
    task, layout = model.task, model.layout
    try:
        with rng.preserved():
            for number in (1, 2):
                trainer = _DryRunTrainer(context)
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
        model.lend(layout.initial, context.device)
        model.evaluate()
    return max(rounds, key=lambda own: sum(context.train.epochs if e is None else e for e in own))


class _DryRunTrainer(SealedTrainer):
    """Of each private fit, it checks one step's gradients on made-up rows."""

    def __init__(self, context: TrainContext) -> None:
        super().__init__(context)
        self.passes: list[int | None] = []

    def _count_labels(self, classes: int) -> Tensor:
        return torch.ones(classes)

    def _train(self, gradients: RowGradients, optimizer: Optimizer) -> int:
        if gradients.phase.epochs == 0:
            return 0
        self.passes.append(gradients.phase.epochs)
        name = quoted(gradients.client.layout.model)
        try:
            rows = self._check_rows_apart(gradients, name)
        except InputError:
            raise
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            raise InputError(
                f"the gradient of each row cannot be taken in the model {name} ({said(error)}). "
                "Keep the rows as the first axis in every layer, or use another model."
            ) from error
        # A short step moves layers that start at zero, behind which a fault would stay hidden.
        length = max(float(rows.sum(0).norm()), 1) * max(optimizer.lr, 1)
        parameters = list(gradients.parameters.values())
        parts = (rows.sum(0) / length).split([parameter.numel() for parameter in parameters])
        optimizer.step([part.view(like.shape).to(like) for part, like in zip(parts, parameters)])
        return 1

    def _check_rows_apart(self, gradients: RowGradients, name: str) -> Tensor:
        """The gradients of made-up rows, as (rows, values), if each is that row's alone."""
        (x, y), (other_x, other_y) = map(self._make_up_rows, (0, 1))
        other_x[0], other_y[0] = x[0], y[0]

        def taken(way: Callable[..., list[Tensor]], *rows: Tensor, seed: int = 0) -> Tensor:
            self._context.seed(seed)
            return torch.cat([each.reshape(len(each), -1) for each in way(*rows)], dim=1)

        gradients.ready()
        pairs, way = [], gradients.together if gradients.batched else gradients.summed
        found = taken(way, x, y)
        if gradients.batched:
            pairs.append((found[:1], taken(way, other_x, other_y)[:1]))
        if not _is_close(found, taken(way, x, y, seed=1)):
            # A row gets another dropout mask alone than in a batch, so the rest is without any.
            self._context.functional_model.evaluate()
            found = taken(way, x, y)
        alone = torch.cat([taken(gradients.summed, *row) for row in zip(x.split(1), y.split(1))])
        pairs.append((found, alone if gradients.batched else alone.sum(0, keepdim=True)))
        if not all(_is_close(*pair) for pair in pairs):
            raise InputError(
                f"in the model {name}, a row's gradient in a batch is not the one that it has "
                "alone, so clipping would not bound its effect. Let neither the loss nor the model "
                "mix rows, and use each parameter only by calling its layer."
            )
        return alone

    def _make_up_rows(self, number: int) -> tuple[Tensor, Tensor]:
        task, dtype = self._context.functional_model.task, self._context.functional_model.dtype
        draw = stream("rehearsal", number)
        # In [0, 1), like the rows that every model has been probed with.
        x = torch.from_numpy(draw.random((_ROWS, *task.shape))).to(dtype)
        if task.classes:
            return x, torch.arange(_ROWS) * (1 + number) % task.classes
        return x, torch.from_numpy(draw.normal(size=_ROWS)).to(dtype)


def _is_close(ours: Tensor, theirs: Tensor) -> bool:
    return bool(((ours - theirs).norm(dim=1) <= _TOLERANCE * theirs.norm(dim=1) + 1e-9).all())
