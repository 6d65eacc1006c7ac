from typing import Annotated

from pydantic import Field

from unalike.methods.base import Count, Learner, Method, NonNegative, PositiveShare, method


@method("trees", Learner("trees", tunes={"depth": (3, 6, 8)}, patience=3))
def trees(
    depth: Annotated[int, Field(ge=1, le=10)] = 6,
    learning_rate: PositiveShare = 0.1,
    trees_a_round: Count = 10,
    bins: Annotated[int, Field(ge=2, le=255)] = 64,
    min_leaf: Count = 10,
    penalty: NonNegative = 1.0,
    column_share: PositiveShare = 0.7,
    personal: bool = True,
) -> Method:
    """Gradient-boosted trees from summed histograms, and each client's own on top (Friedman, 2001).

    Sends: counts of people between the edges of bins, and of rows by class; then for each level of
    each tree, sums of gradients and of people by node, column and bin. Keeps: its own trees.
    Shows: most people's target and rough values, since a bin of a deep node often holds one person.

    For tables and flat arrays. It brings its own model, so `[model]` and `[train]` do not apply.
    """
    from unalike.learners.trees.federated import Boosting  # Numba takes a while to import.

    return Boosting(
        depth, learning_rate, trees_a_round, bins, min_leaf, penalty, column_share, personal
    )
