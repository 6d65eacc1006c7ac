"""A method: both halves of one paper."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from torch import Tensor, nn

from unalike.core.channels import Channels
from unalike.core.client import Client
from unalike.core.errors import InputError
from unalike.core.features import split
from unalike.core.federation import Federation, Member
from unalike.core.messages import Message
from unalike.core.model import Model
from unalike.core.needs import Need
from unalike.core.parts import Layout
from unalike.core.phase import Phase
from unalike.core.task import Task
from unalike.core.warm_start import fine_tunings, in_common

if TYPE_CHECKING:
    from unalike.core.corrections import Correction


class Maker(Protocol):
    """Builds fresh, seeded modules for `Method.build`."""

    @property
    def task(self) -> Task: ...

    @property
    def embedder(self) -> str | None:
        """Where a row's numbers are codes, such as tokens: the name of a module that takes them."""

    def model(self, shape: tuple[int, ...] | None = None) -> nn.Module:
        """The client's own model, for rows of `shape` (default: the task's)."""

    def module(self, name: str, output: tuple[int, ...]) -> nn.Module:
        """Another module that the settings name, from the task's rows to rows of `output`."""


class DefaultSchedule(NamedTuple):
    """A method's defaults for the keys of `[schedule]` with these names."""

    kind: str = "sync"
    buffer: int | None = None


class Method(ABC):
    """A method object holds settings only. State is plain tensors that the engine holds."""

    models_may_differ: bool = False
    needs: tuple[Need, ...] = ()
    ops: ClassVar[tuple[str, ...]] = ("train",)
    """The questions that `round` asks clients."""
    default_schedule: ClassVar[DefaultSchedule] = DefaultSchedule()
    narrows: ClassVar[bool] = False
    """Whether it acts on `federation.effort`. A method with a `sliced` upload is taken to."""

    @property
    def asynchronous(self) -> bool:
        """Whether it is made for replies that come at any time, and takes no other schedule."""
        return self.default_schedule.kind == "async"

    @property
    def independent(self) -> bool:
        """Whether no client's model depends on another's, so that each keeps its own best round."""
        return False

    @property
    def lockstep(self) -> bool:
        """Whether a reply means something only in the round of its question."""
        return len(self.ops) > 1

    @property
    def weighs(self) -> bool:
        """Whether the clients' weights matter to the server."""
        return True

    @property
    def mentions(self) -> Sequence[str]:
        """The clients that its options name."""
        return ()

    def build(self, make: Maker) -> nn.Module | Model:
        """One module with everything that a client holds, whose `forward` predicts; or a `Model`.

        It runs under a seed that is equal for all architectures; `make` does not draw from it.
        """
        return make.model()

    def predicts_with(self, layout: Layout) -> Sequence[str]:
        """The tensors that `forward` reads. They are what a finished run stores."""
        return tuple(layout.initial)

    def features(self, net: nn.Module, x: Tensor) -> Tensor:
        """What the report draws of `build`'s module. By default, its model's features."""
        return split(net, x)[0]

    def summary(self, state: Message, task: Task) -> dict[str, Any]:
        """Plain data for the results, about the kept round. The report draws an `importance`."""
        return {}

    def check(self, layouts: Sequence[Layout]) -> None:  # noqa: B027
        """Raise InputError, with a remedy, if these architectures cannot work together."""

    def corrected(self, correction: "Correction") -> "Method":
        """This method with `correction` on whatever it shares."""
        raise InputError(
            "it shares no parameters, so there is nothing to correct. Remove method.correction."
        )

    def stepped(self, **changes: Any) -> "Method":
        """This method with other settings of its `ServerStep`."""
        raise InputError(
            "its server moves no common model along a mean update, so there is no step to tune. "
            "Remove the method.server_ keys."
        )

    def welcome(self, state: Message, members: Sequence[Member]) -> Message:
        """What a finished run leaves for a newcomer with the architecture of these `members`.

        By default, whatever `publish` gives all of them alike. It must hold no client's own.
        """
        return in_common(self.publish(state, member) for member in members)

    def arrive(self, client: Client, welcome: Message) -> Sequence[Phase]:
        """Set the weights that a newcomer starts from, and return the ways it may adapt them.

        Cross-validation on its rows picks one of those, with its rate and length, or none.
        """
        try:
            self.predictor(client, welcome)
        except KeyError as error:
            raise InputError(
                f"each client gets a {error} of its own. Define `welcome` to give a newcomer one."
            ) from error
        return fine_tunings(client)

    @abstractmethod
    def uploads(self, op: str, layout: Layout) -> Channels:
        """All that a client may send in reply to `op`."""

    @abstractmethod
    def init(self, federation: Federation) -> Message:
        """The server's state before round one."""

    @abstractmethod
    def round(self, federation: Federation, state: Message) -> Message:
        """The server half: its state after one more round."""

    @abstractmethod
    def client(self, op: str, client: Client, message: Message) -> Message:
        """The client half: the reply to one question."""

    @abstractmethod
    def publish(self, state: Message, member: Member) -> Message:
        """What `member` needs from the server in order to predict."""

    @abstractmethod
    def predictor(self, client: Client, message: Message) -> None:
        """Set `client.weights` to those that predict. Nothing done here is remembered."""
