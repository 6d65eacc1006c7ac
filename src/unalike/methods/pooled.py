from unalike.core.channels import Channel, Channels
from unalike.core.client import Client
from unalike.core.errors import InputError
from unalike.core.federation import Federation, Member
from unalike.core.messages import Message
from unalike.core.method import POOLED_ROWS, Correction, Method
from unalike.core.parts import EVERYTHING, Layout
from unalike.core.phase import Phase
from unalike.core.registry import Learner, method
from unalike.methods.base.fitting import FitPooled


@method("pooled")
class Pooled(Method):
    """One model for each architecture, trained on all clients' rows as if they could be pooled.

    Sends: its rows, so it runs in simulation only. Keeps: nothing.
    """

    models_may_differ = True
    weighs = False
    needs = (POOLED_ROWS,)

    def with_correction(self, correction: Correction) -> Method:
        raise InputError(
            "it trains in one place, with no drift to correct. Remove method.correction."
        )

    def uploads(self, op: str, layout: Layout) -> Channels:
        return {"model": Channel(layout.take(EVERYTHING), reduce="each")}

    def round(self, federation: Federation, state: Message) -> Message:
        pools = federation.pools
        inbox = federation.ask("train", lambda pool: self.publish(state, pool), pools)
        models = inbox.each("model")
        return state | {pool.layout.key: models[pool.name] for pool in pools if pool.name in models}

    def client(self, op: str, client: Client, message: Message) -> Message:
        self.predictor(client, message)
        client.fit(Phase())
        return {"model": client.take(EVERYTHING)}

    def publish(self, state: Message, member: Member) -> Message:
        return {"model": state.get(member.layout.key, {})}


@method("pooled-trees", Learner("lightgbm", rounds=1, own_values=True))
def pooled_trees() -> Method:
    """LightGBM on all clients' rows, with the client as a column: a part of `pooled` on tables.

    Sends: its rows, so it runs in simulation only. Keeps: nothing.
    """
    from unalike.learners.trees import forest, local  # LightGBM takes a while to import.

    return FitPooled(forest.Trees, local.fit_rows, local.for_client)


@method("pooled-linear", Learner("ridge", rounds=1, own_values=True))
def pooled_linear() -> Method:
    """Ridge or logistic regression with the client as a column: a part of `pooled` on tables.

    Sends: its rows, so it runs in simulation only. Keeps: nothing.
    """
    from unalike.learners import linear

    return FitPooled(linear.Linear, linear.fit_rows, linear.for_client)
