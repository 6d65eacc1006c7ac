"""All that it takes to write a method. These names are public."""

from unalike.core.channels import Channel, Inbox
from unalike.core.client import Client
from unalike.core.messages import Message, Tensors
from unalike.core.method import (
    CLASSES,
    HIDDEN_LAYER,
    PUBLIC_ROWS,
    Federation,
    Maker,
    Member,
    Method,
    Model,
)
from unalike.core.outcomes import outcomes_of
from unalike.core.parts import BODY, BUFFERS, EVERYTHING, HEAD, NORMS, PARAMETERS, Layout, under
from unalike.core.phase import Batch, Phase, Steer, Step, split
from unalike.core.registry import Learner, method
from unalike.methods.base.averaging import Averaging
from unalike.testing.check import check

__all__ = [
    "BODY",
    "BUFFERS",
    "CLASSES",
    "EVERYTHING",
    "HEAD",
    "HIDDEN_LAYER",
    "NORMS",
    "PARAMETERS",
    "PUBLIC_ROWS",
    "Averaging",
    "Batch",
    "Channel",
    "Client",
    "Federation",
    "Inbox",
    "Layout",
    "Learner",
    "Maker",
    "Member",
    "Message",
    "Method",
    "Model",
    "Phase",
    "Steer",
    "Step",
    "Tensors",
    "check",
    "method",
    "outcomes_of",
    "split",
    "under",
]
