"""The heads of tasks and replies. Each side checks what the other sends against these."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from unalike.aggregation.secure.site_key import parse_key
from unalike.aggregation.secure.vector import MOST_ANNOUNCED_BYTES
from unalike.core.channels import Channels
from unalike.core.errors import InputError, printable
from unalike.core.results import Lineage

_MOST_ROWS = 10**9

RowCount = Annotated[int, Field(ge=0, le=_MOST_ROWS)]
Whole = Annotated[int, Field(ge=0, lt=2**62)]
Words = Annotated[str, Field(max_length=500)]
TrainingName = Annotated[str, Field(pattern=r"^[a-z0-9-]{1,40}$")]
"""Names one training, and its folder at both ends."""


def _is_a_key(text: str) -> str:
    parse_key(text)
    return text


PublicKey = Annotated[str, AfterValidator(_is_a_key)]
Group = dict[str, Any]
"""With whom a site masks, and the form of the sum: see `OneTripSum.group`."""
BlendFields = tuple[list[list[float]], int, float, list[int]]
"""The fields of `BlendTerms`."""


class WireModel(BaseModel):
    """Unknown keys are ignored, so that a later release may add some."""

    model_config = ConfigDict(allow_inf_nan=False, frozen=True)


class Greeting(WireModel):
    """The first task. In an update it names the `run`, which may start `afresh`."""

    run: str | None = None
    afresh: bool = False


class Hello(WireModel):
    """A site's first reply. Under privacy, or of too few people, counts are 1 and 0 and 0.

    A site that `recovers` can take part in a secure sum that survives dropouts.
    """

    target: Words
    pictures: bool = False
    train: RowCount
    validation: RowCount
    test: RowCount
    key: PublicKey | None = None
    recovers: bool = False
    light: bool = False


class SurveyTask(WireModel):
    """A question outside a training. With a `group`, its reply is masked."""

    op: str
    group: Group | None = None


class Adopt(WireModel):
    """The body has the public rows, if there are any."""

    encoding: dict[str, Any]


class Adopted(WireModel):
    """What may have changed since `Hello`."""

    train: RowCount | None = None
    key: PublicKey | None = None


class Work(WireModel):
    """One of a training's questions. The site's state is `version`, and its new one is `tick`.

    A masked reply is multiplied by `weight`. Without a `group` it is held back. With `own_round`,
    the site keeps track of its best round itself. With `all_rows`, its held-out rows train too.
    A task with a `fold` is of that fold of an outside validation, which has an encoding of its own.
    """

    training: TrainingName
    settings: dict[str, Any]
    model: str
    op: str
    round: Whole
    tick: Whole
    version: Whole
    keep: list[Whole]
    effort: float = Field(default=1.0, gt=0, le=1)
    clip: float | None = Field(default=None, gt=0)
    store: bool = False
    weight: float = Field(default=1.0, gt=0)
    group: Group | None = None
    own_round: bool = False
    all_rows: bool = False
    fold: Whole | None = None


class Done(WireModel):
    """The reply to `Work`. `entries` has the forms that a held reply's channels leave open."""

    wrote_state: bool = False
    fault: Words | None = None
    trained: bool = False
    share: float = Field(default=1.0, gt=0, le=1e3)
    error: float | None = Field(default=None, ge=0)
    spent: float | None = Field(default=None, ge=0)
    withheld: bool = False
    entries: str = Field(default="[]", max_length=MOST_ANNOUNCED_BYTES)


class Mask(WireModel):
    """Of the reply to `of` that the site holds: its vector for `group`, or a stage of `sum`."""

    op: str
    of: str
    sum: str = ""
    group: Group | None = None
    discount: float = Field(default=1.0, ge=0, le=1)


class Choose(SurveyTask):
    op: Literal["errors", "tried", "least"]
    offered: dict[str, TrainingName]
    terms: BlendFields | None = None


class InFold(WireModel):
    """What `hello`, `survey` and `adopt` also have, in a fold of an outside validation."""

    fold: Whole | None = None


class ExternalTask(WireModel):
    """For a site that was left out of a fold. The body is that fold's model for a stranger."""

    encoding: dict[str, Any]
    settings: dict[str, Any]
    model: str
    training: dict[str, Any]


class TrainingEnd(WireModel):
    """How one training ended. `log` is where its rounds go, and `traffic` is this site's.

    `refit` is the training on all rows whose model is stored in its place.
    """

    settings: dict[str, Any]
    model: str
    course: dict[str, Any]
    log: str = Field(pattern=r"^(rounds|baselines/alone(-[a-z]{1,20})?|methods/[0-9]{1,4})\.jsonl$")
    traffic: list[Whole]
    privacy: dict[str, Any] | None
    refit: TrainingName | None = None


class Close(WireModel):
    """The last task. Its body has each training's log, as far as it concerns this site."""

    trained: dict[TrainingName, TrainingEnd]
    leader: TrainingName
    baselines: dict[str, TrainingName]
    offered: dict[str, TrainingName]
    contenders: dict[str, TrainingName]
    trials: Whole
    best_federated: str | None = None
    terms: BlendFields | None
    sites: Whole
    lineage: Lineage | None = None


_Model = TypeVar("_Model", bound=WireModel)


def parse_head(kind: type[_Model], head: Any) -> _Model:
    try:
        return kind.model_validate(head)
    except ValidationError as error:
        fault = error.errors()[0]
        place = printable(".".join(map(str, fault["loc"]))[:80])
        raise InputError(
            f"A message of the kind {kind.__name__.lower()} is malformed at {place}: "
            f"{fault['msg']}. Check that both sides run the same version of unalike."
        ) from None


def name_reply(training: str, op: str, tick: int) -> str:
    """How a `Mask` refers to a reply that its site holds."""
    return f"{training} {op} {tick}"


def can_add(channels: Channels) -> bool:
    return bool(channels) and all(channel.reduce != "each" for channel in channels.values())
