from collections.abc import Iterator

from torch import Tensor

from unalike.core.types import Client, Message, Tensors
from unalike.core.vectors import flat, prefixed, scalar, scaled, within
from unalike.methods.base import PARAMETERS, Batch, Phase, Share, Step, method
from unalike.methods.base.paired import Pair, Paired


@method("apfl")
class Apfl(Paired):
    """Predicts with a learned mixture of personal and shared weights (Deng et al., 2020).

    Sends: the shared model's update. Keeps: the personal model and its share, alpha.
    """

    alpha: Share = 0.5
    adaptive: bool = True

    def phases_for(self, client: Client, message: Message) -> Iterator[Phase]:
        yield Phase(loss=both_losses, step=self.step, given=self._share(client))
        client.state["share"] = client.fits[-1].given

    def step(self, step: Step) -> Tensors:
        weights, alpha = step.weights, step.batch.given["alpha"]
        slopes = step.gradient(weights | mixture(weights, alpha), step.batch)
        of_mixture = within("personal", slopes)
        if self.adaptive:
            gap = flat(within("personal", weights)) - flat(within("shared", weights))
            step.batch.given["alpha"] = (alpha - step.lr * gap @ flat(of_mixture)).clamp(0, 1)
        return slopes | prefixed("personal", scaled(of_mixture, float(alpha)))

    def predictor(self, client: Client, message: Message) -> None:
        client.load(message["model"])
        client.load(mixture(client.take(PARAMETERS), self._share(client)["alpha"]))

    def _share(self, client: Client) -> Tensors:
        return client.state.get("share", {"alpha": scalar(self.alpha)})


def both_losses(net: Pair, batch: Batch) -> Tensor:
    return batch.loss(net.shared(batch.x.clone())) + batch.loss(net.personal(batch.x))


def mixture(weights: Tensors, alpha: Tensor) -> Tensors:
    shared, personal = within("shared", weights), within("personal", weights)
    return prefixed("personal", {n: shared[n].lerp(v, float(alpha)) for n, v in personal.items()})
