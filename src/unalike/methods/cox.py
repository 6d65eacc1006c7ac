from typing import Literal

from unalike.methods.base import Learner, Method, NonNegative, method

_LEARNER = Learner(
    "cox",
    tunes={"penalty": (0.1, 1.0, 10.0, 100.0, 1000.0)},
    compared={"penalty": 10.0, "missing": "indicator"},
    refits=True,
    exact=True,
)


@method("cox", _LEARNER)
def cox(
    penalty: NonNegative = 0.0,
    ties: Literal["efron", "breslow"] = "efron",
    errors: Literal["auto", "ordinary", "robust", "clustered"] = "auto",
    missing: Literal["auto", "drop", "indicator"] = "auto",
) -> Method:
    """Proportional hazards with a baseline for each client, equal to the pooled fit (Cox, 1972).

    Sends: counts of rows and people by level, event, and missing or unusual values, and the mean of
    its longest times; for each Newton step, the sums of its loss, gradient and Hessian; and last,
    sums for standard errors, for the check of proportional hazards and for how far the sites' own
    estimates differ, and a life table on a coarse grid of times. Keeps: its own estimates and
    baseline hazard.

    For times to an event. It brings its own model, so `[model]` and `[train]` do not apply.
    """
    from unalike.learners.regression.cox import Cox

    return Cox(penalty, errors, missing, ties)
