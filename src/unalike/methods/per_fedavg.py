from unalike.core.types import Tensors
from unalike.methods.base import Averaging, Count, Method, Phase, Positive, Step, method


@method("per-fedavg")
def per_fedavg(alpha: Positive | None = None, finetune_epochs: Count = 1) -> Method:
    """Learns a model that is good after a client has adapted it (Fallah et al., 2020).

    Sends: the model's update. Keeps: the adapted copy, to predict with.

    This is the first-order form. Half of each batch adapts, at the rate `alpha` (default: the
    learning rate), and the other half gives the gradient there. To predict, a copy is fine-tuned
    for whole epochs, where the paper takes one step.
    """

    def look_ahead(step: Step) -> Tensors:
        half = len(step.batch.y) // 2
        first, second = step.batch.pick(slice(half or None)), step.batch.pick(slice(half, None))
        slopes, rate = step.gradient(step.weights, first), alpha or step.lr
        return step.gradient({n: w - rate * slopes[n] for n, w in step.weights.items()}, second)

    return Averaging(phases=[Phase(step=look_ahead)], adapt=[Phase(epochs=finetune_epochs)])
