"""What the built-in methods are written with: the names of `unalike.kit`, and a few more.

The kit itself is a layer above, since its `check` runs the engine. The types for a hook's
annotations are in `unalike.core.types`. The modules here are recipes that several papers share.
"""

from unalike.core.channels import Channel
from unalike.core.method import CLASSES, HIDDEN_LAYER, PUBLIC_ROWS, Maker, Method, Model, Need
from unalike.core.outcomes import outcomes_of
from unalike.core.parts import BODY, BUFFERS, EVERYTHING, HEAD, NORMS, PARAMETERS, Part, under
from unalike.core.phase import Batch, Phase, Steer, Step, features, head_of, split
from unalike.core.registry import (
    Count,
    Learner,
    Momentum,
    NonNegative,
    Positive,
    PositiveShare,
    Share,
    TwoOrMore,
    method,
)
from unalike.methods.base.averaging import Averaging, ServerStep
