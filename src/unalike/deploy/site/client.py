"""What plugs into a `Site`: the rows and the model, in PyTorch or in the user's own framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from unalike.core.channels import Channels
from unalike.core.messages import AnyMessage, Bytes
from unalike.deploy.https.payloads import Body
from unalike.deploy.protocol.tasks import Adopt, Done, Work
from unalike.disclosure.declarations import Scope
from unalike.disclosure.gate import not_agreed

Reply = tuple[dict[str, Any], Iterable[Bytes]]
"""A head, and the pieces of a body."""


class NotFinite(Exception):
    """A model's numbers have blown up. The round then does not count at this site."""


class SiteTraining(ABC):
    """One training that the site has agreed to. Its files are in `folder`.

    `scope` is all that may leave during it, which is `masked` or not. A state is the file
    `state_prefix` + version in `states`. `sign` makes a higher score better. It is None where
    data changes, since rounds were then scored on different rows.
    """

    scope: Scope
    masked: bool
    sign: int | None
    folder: Path
    states: Path
    state_prefix = ""

    def state_file(self, version: int) -> Path:
        return self.states / f"{self.state_prefix}{version}.safetensors"

    @abstractmethod
    def run(self, task: Work, version: int, message: Body) -> tuple[Done, Iterable[Bytes] | None]:
        """From that version of the state: how it went, and any reply. Both may raise NotFinite."""

    @abstractmethod
    def decode_reply(self, task: Work, content: Bytes) -> tuple[dict[str, Any], Channels]:
        """One of its own replies, and the channels that a masked sum adds it on."""

    def start_staged_sum(
        self, message: Any, weight: float, channels: Channels
    ) -> Callable[[str, Body], Reply]:
        """What answers each stage of a sum that survives dropouts."""
        raise not_agreed("a sum that survives dropouts")

    def check_restart(self, task: Work, lost: Path) -> None:  # noqa: B027
        """Raise InputError if the training may not start again, now that a state is `lost`."""


class SiteClient(ABC):
    """`scope` is all that may leave during the run. `work` is a folder that goes when it is over.

    A task that it has no answer to is one that the site has not agreed to.
    """

    scope: Scope
    work: Path

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The fields of `Hello`, but for the key."""

    def survey(self, op: str, message: Body, secret: bytes) -> tuple[AnyMessage, Channels]:
        """The answer to a question by which the encoding is agreed, and its declared form."""
        raise not_agreed("statistics of its rows")

    @abstractmethod
    def adopt(self, task: Adopt, public: Body) -> dict[str, Any]:
        """Encode the rows from now on as the task says. Returns what that changes of `Hello`."""

    @abstractmethod
    def open_training(self, task: Work) -> SiteTraining:
        """Raises InputError unless the site has agreed to the task's settings and model."""

    def choose(self, task: Mapping[str, Any]) -> tuple[AnyMessage, Channels]:
        """The answer to a question by which blends are chosen, and its declared form."""
        raise not_agreed("a choice among methods")

    @abstractmethod
    def close(self, task: Mapping[str, Any], logs: Body) -> dict[str, Any] | None:
        """Write the site's models and results. Returns the scores, if it lets them leave."""
