"""Each row's own gradient, and their sum once each is clipped. Nothing here is noised yet."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from unalike.aggregation.privacy import require_opacus
from unalike.core.client import Client
from unalike.core.errors import InputError, quoted, said
from unalike.core.phase import Batch, Phase
from unalike.models.probe import is_batch_norm
from unalike.training.fit_job import TrainContext

_VALUES_AT_ONCE = 1 << 23


class RowGradients:
    """Those of one phase's loss, at `parameters`, which the caller may change in place.

    Gradients come in float64, in the order of `parameters`, with the rows as their first axis.
    They are taken in the weights' own precision, even under `engine.mixed_precision`.
    """

    def __init__(self, context: TrainContext, client: Client, phase: Phase) -> None:
        require_opacus()
        from opacus import GradSampleModule

        model, layout, device = context.functional_model, client.layout, context.device
        self._model, self._device, self.client, self.phase = model, device, client, phase
        self.moving = layout.names(phase.part)
        trained = (name for name in self.moving if name in layout.parameters)
        self.parameters = {n: model.placed(client.weights[n], device, True) for n in trained}
        self._rest = {n: w for n, w in client.weights.items() if n not in self.parameters}
        self._given = {name: tensor.to(device) for name, tensor in phase.given.items()}
        self.ready()
        _validate(model.module, layout.model)
        self._samplers = GradSampleModule.GRAD_SAMPLERS
        self.layers = list(filter(_trains, model.module.modules()))
        # Opacus's way with layers that it has no formula for copies them, and fails on a parameter
        # that the loss uses itself. One row at a time is slower, and always right.
        self.batched = all(type(layer) in self._samplers for layer in self.layers)

    def ready(self) -> None:
        """Set the module to train. Its buffers are fresh, so that no earlier row shows in them."""
        self._model.lend(self._rest, self._device)
        # Fresh too, since cuDNN's recurrent layers move theirs away from `parameters`.
        self._leaves = {n: p.detach().requires_grad_() for n, p in self.parameters.items()}
        self._model.bind(self._leaves)
        self._model.train(self.moving)

    def check(self) -> None:
        """Raise InputError if a made-up row fails here: that fault is no person's."""
        task, dtype = self._model.task, self._model.dtype
        y = torch.zeros(1, dtype=torch.int64 if task.classes else dtype)
        try:
            self.ready()
            self.summed(self._model.probe.x[:1], y)
        except Exception as error:
            raise InputError(
                f"The model {quoted(self._model.layout.model)} gives no gradient on "
                f"{self._device}, even for a made-up row ({said(error)}), so private training "
                "stopped. Mend that, or choose another engine.device."
            ) from error

    def clipped_sum(self, x: Tensor, y: Tensor, clip: float) -> list[Tensor]:
        """A row moves this by `clip` at most. One that fails, or is not finite, counts as zero."""
        from opacus.optimizers import DPOptimizer

        # Opacus clips in its parameters' precision, so it gets stand-ins for them in float64.
        zeros = [torch.zeros_like(leaf, dtype=torch.float64) for leaf in self._leaves.values()]
        sums: list[Any] = [zero.detach().requires_grad_() for zero in zeros]
        clipper = DPOptimizer(
            torch.optim.SGD(sums), noise_multiplier=0, max_grad_norm=clip, expected_batch_size=1
        )
        size = max(_VALUES_AT_ONCE // sum(map(torch.numel, sums)), 1)
        for start in range(0, len(y), size):
            for gradients in self._whatever_works(x[start : start + size], y[start : start + size]):
                for holder, gradient in zip(sums, _finite(gradients)):
                    holder.grad_sample = gradient
                clipper.clip_and_accumulate()
        return [zero if s.summed_grad is None else s.summed_grad for zero, s in zip(zeros, sums)]

    def together(self, x: Tensor, y: Tensor) -> list[Tensor]:
        """By Opacus's formulas, from one pass over all the rows."""
        calls: list[tuple[nn.Module, list[Tensor], Tensor]] = []

        def record(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            if output.requires_grad:
                # Opacus unfolds images by their strides, which it takes to be the usual ones.
                calls.append((layer, [each.detach().contiguous() for each in inputs], output))
            return output.clone()  # The next layer may work in place.

        with ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_hook(record, prepend=True))
            slopes = self._slopes(x, y, lambda: [output for _, _, output in calls])
        found: dict[Tensor, Tensor] = {}
        for (layer, inputs, _), slope in zip(calls, slopes):
            for leaf, own in self._samplers[type(layer)](layer, inputs, slope.contiguous()).items():
                if own.shape != (len(y), *leaf.shape):
                    raise ValueError(f"{type(layer).__name__} does not get one entry for each row")
                found[leaf] = found[leaf] + own if leaf in found else own
        return [
            (found[leaf] if leaf in found else leaf.new_zeros(len(y), *leaf.shape)).double()
            for leaf in self._leaves.values()
        ]

    def summed(self, x: Tensor, y: Tensor) -> list[Tensor]:
        """By autograd, the rows' total as if it were one row's."""
        slopes = self._slopes(x, y, lambda: list(self._leaves.values()))
        return [slope.double().unsqueeze(0) for slope in slopes]

    def _slopes(self, x: Tensor, y: Tensor, at: Callable[[], list[Tensor]]) -> Sequence[Tensor]:
        # Copies, since a module or a loss may change what it is given.
        given = {name: tensor.clone() for name, tensor in self._given.items()}
        x, y = (rows.to(self._device, copy=True) for rows in (x, y))
        with torch.enable_grad(), self._model.scope():
            batch = Batch(x, y, given, self._model.task)
            total = self.phase.loss(self._model.module, batch).sum()
        return torch.autograd.grad(total, at(), materialize_grads=True) if at() else ()

    def _whatever_works(self, x: Tensor, y: Tensor) -> list[list[Tensor]]:
        """An error would tell of the row that caused it, so only a made-up row's is raised."""
        if self.batched:
            with suppress(Exception):
                self.ready()
                return [self.together(x, y)]
        found = []
        for row in zip(x.split(1), y.split(1)):
            with suppress(Exception):
                self.ready()
                found.append(self.summed(*row))
        if len(found) < len(y):
            self.check()
        return found


def _trains(layer: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in layer.parameters(recurse=False))


def _finite(gradients: list[Tensor]) -> list[Tensor]:
    totals = torch.stack([gradient.reshape(len(gradient), -1).sum(1) for gradient in gradients])
    if (sound := totals.isfinite().all(0)).all():
        return gradients
    return [g.where(sound.view(-1, *[1] * (g.dim() - 1)), 0) for g in gradients]


def _validate(module: nn.Module, model: str) -> None:
    from opacus.validators import ModuleValidator

    # Opacus looks only at layers whose parameters train, and a norm mixes rows without any.
    for layer in module.modules():
        mixes = is_batch_norm(layer) and (layer.training or layer.running_mean is None)
        if mixes or (layer.training and getattr(layer, "track_running_stats", False)):
            raise InputError(
                f"the model {quoted(model)} has a {type(layer).__name__}, whose statistics mix "
                "rows and are not noised. Use a model with GroupNorm or LayerNorm, or with neither."
            )
        if type(layer) in ModuleValidator.VALIDATORS and _trains(layer):
            errors = ModuleValidator.VALIDATORS[type(layer)](layer) if layer.training else []
            if errors:
                raise InputError(
                    f"the model {quoted(model)} has a {type(layer).__name__}, which Opacus cannot "
                    "train privately. Use its counterpart in opacus.layers, or another model."
                )
