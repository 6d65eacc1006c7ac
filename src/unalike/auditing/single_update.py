"""The reply of a client with one row to the first round, by the run's own method and uplink."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from unalike.aggregation.privacy.budget import PrivacyBudget
from unalike.auditing.targets import ModelPart
from unalike.core.client import Client, LocalTrainer
from unalike.core.messages import Tensors
from unalike.core.phase import FitResult, Phase
from unalike.engine.client import record_privacy
from unalike.training.fit_job import TrainContext
from unalike.training.private.dp_sgd import PrivacyPlan, PrivateTrainer
from unalike.training.private.sealed_client import SealedClient
from unalike.training.trainer import StackingTrainer

_LAVISH = 1e3
"""An epsilon at which the noised count of one row is 1."""


@dataclass
class RecordingTrainer:
    """A trainer that notes each phase, with the weights that it started from."""

    trainer: LocalTrainer
    phases: list[tuple[Phase, Tensors]] = field(default_factory=list)

    def fit(self, client: Client, phase: Phase) -> FitResult:
        self.phases.append((phase, dict(client.weights)))
        return self.trainer.fit(client, phase)

    def compute(self, client: Client, phase: Phase, weights: Tensors) -> Tensor:
        return self.trainer.compute(client, phase, weights)


def lone_update(
    part: ModelPart,
    row: tuple[Tensor, Tensor],
    public: Tensor | None,
    clip: float | None,
    noise: float,
) -> tuple[Tensors, list[tuple[Phase, Tensors]]]:
    """The update as the server decodes it, and the phases that made it without privacy.

    `clip` is that of privacy at either level, and `noise` is the multiplier of a DP-SGD step.
    """
    plan, layout = part.plan, part.functional_model.layout
    context = TrainContext(part.functional_model, plan.experiment.train, torch.device("cpu"), False)
    watched, level = (
        RecordingTrainer(StackingTrainer(context, stacking=False)),
        plan.experiment.uplink.level,
    )

    def update(trainer: LocalTrainer, sealed: bool) -> Tensors:
        found: Tensors = {}
        state: dict[str, Tensors] = {}
        for op, message in record_privacy.first_questions(plan, layout):
            key = (plan.experiment.seed, "audit", op)
            client = Client("audit", plan.task, layout, *row, state, key, trainer, public)
            client = SealedClient.of(client, trainer) if sealed else client
            uplink = plan.uplink(op, layout, 1, clip if level == "client" else None)
            sent, _ = uplink.send(plan.method.client(op, client, message), client.state)
            for channel, tensors in uplink.bounded(uplink.restore(sent)).items():
                if uplink.declared[channel].kind != "value":
                    found = tensors | found
                elif tensors.keys() <= layout.parameters:
                    found = {n: own - layout.initial[n] for n, own in tensors.items()} | found
        return found

    plain = update(watched, False)
    if level != "record" or clip is None:
        return plain, watched.phases
    with TemporaryDirectory() as folder:
        budget = PrivacyBudget(Path(folder) / "spend.json", math.inf, 1e-5)
        private = PrivateTrainer(
            context, *row, budget, PrivacyPlan(_LAVISH, 1e-5, clip, 1, (None,))
        )
        private.noise = noise
        return update(private, True), watched.phases
