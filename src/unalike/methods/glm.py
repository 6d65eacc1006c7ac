from typing import Literal

from unalike.methods.base import Learner, Method, NonNegative, method

_LEARNER = Learner(
    "glm",
    tunes={"penalty": (0.1, 1.0, 10.0, 100.0, 1000.0), "intercept": ("site", "common")},
    compared={"penalty": 10.0, "intercept": "site", "missing": "indicator"},
    refits=True,
    exact=True,
)


@method("glm", _LEARNER)
def glm(
    penalty: NonNegative = 0.0,
    intercept: Literal["common", "site", "random"] = "common",
    errors: Literal["auto", "ordinary", "robust", "clustered"] = "auto",
    missing: Literal["auto", "drop", "indicator"] = "auto",
) -> Method:
    """Exact linear, logistic, multinomial or Poisson regression (Wu et al., 2012).

    Sends: counts of rows and people by level, outcome, and missing or unusual values; for each
    Newton step, the sums of its loss, gradient and Hessian; and last, sums for standard errors, for
    a typical intercept and for how far the sites' own estimates differ. Keeps: its own estimates
    and intercept.

    For tables and flat arrays. It brings its own model, so `[model]` and `[train]` do not apply.
    """
    from unalike.learners.regression.glm import GeneralisedLinear

    return GeneralisedLinear(penalty, errors, missing, intercept)
