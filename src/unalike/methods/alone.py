from functools import partial

from unalike.core.method import Method
from unalike.core.parts import EVERYTHING
from unalike.core.registry import Learner, method
from unalike.methods.base.averaging import Averaging
from unalike.methods.base.fitting import FitAlone
from unalike.methods.pfedes import pfedes


@method("alone")
def alone() -> Method:
    """Each client trains its own model on its own rows: what joining has to beat.

    Sends: nothing. Keeps: the whole model.
    """
    return Averaging(personal=EVERYTHING, models_may_differ=True)


@method("alone-trees", Learner("lightgbm", rounds=1, own_values=True))
def alone_trees() -> Method:
    """Each client's own LightGBM, tuned by cross-validation: a part of `alone` on tables.

    Sends: nothing. Keeps: the whole model.
    """
    from unalike.learners.trees import forest, local  # LightGBM takes a while to import.

    return FitAlone(forest.Trees, local.fit_rows)


@method("alone-boosting", Learner("boosting", rounds=1, own_values=True))
def alone_boosting() -> Method:
    """The personal part of `trees`, with no shared forest: a part of `alone` on tables.

    Sends: nothing. Keeps: the whole model.
    """
    from unalike.learners.trees import forest, personal  # Numba takes a while to import.

    return FitAlone(forest.Trees, personal.fit_rows)


@method("alone-linear", Learner("ridge", rounds=1, own_values=True))
def alone_linear() -> Method:
    """Each client's own ridge or logistic regression: a part of `alone` on tables.

    Sends: nothing. Keeps: the whole model.
    """
    from unalike.learners import linear

    return FitAlone(linear.Linear, linear.fit_rows)


_unshared = partial(pfedes, share=False)
_unshared.__doc__ = """pFedES with nothing shared: a part of `alone` wherever `pfedes` is trained.

Sends: nothing. Keeps: the whole model.
"""
method("alone-pfedes")(_unshared)
