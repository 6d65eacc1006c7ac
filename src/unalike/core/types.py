"""The types that a method's hooks take and return, for its annotations."""

from unalike.core.channels import Channels, Inbox
from unalike.core.client import Client
from unalike.core.messages import Message, Tensors
from unalike.core.method import Federation, Member
from unalike.core.parts import Layout

__all__ = ["Channels", "Client", "Federation", "Inbox", "Layout", "Member", "Message", "Tensors"]
