"""Every key of the experiment file. None means that the run chooses."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from unalike.config.conditions import ClockSettings, FaultSettings, ScheduleSettings
from unalike.config.uplink import DownlinkSettings, UplinkSettings
from unalike.core.baselines import ALONE, Baseline, baseline_of
from unalike.core.registry import Momentum, Positive
from unalike.core.settings import Settings
from unalike.data.config.settings import DataSettings
from unalike.methods.base.server_step import Optimizer
from unalike.models.architectures.catalogue import FAMILIES
from unalike.models.factory import label


class CompareSettings(Settings):
    methods: Annotated[list[str], Field(min_length=1)] | None = None
    seeds: int = Field(default=1, ge=1, le=1000)
    cross_fit: bool | Literal["auto"] = "auto"
    trials: int = Field(default=6, ge=1, le=10_000)
    budget: float | None = Field(default=None, gt=0)
    grid: dict[str, Any] = Field(default_factory=dict)
    sweep: dict[str, Any] = Field(default_factory=dict)
    blend: bool = True
    newcomers: int | list[str] | None = Field(
        default=None, description="Clients to hold out and then onboard: how many, or their names."
    )
    newcomer_rows: int | None = Field(
        default=None, ge=2, description="The rows that a held-out client learns from. Default: 20."
    )

    @field_validator("newcomers", mode="before")
    @classmethod
    def _a_count_or_names(cls, given: object) -> object:
        if given is None or (type(given) is int and given > 0):
            return given
        if isinstance(given, list) and given and all(type(own) in (str, int) for own in given):
            return [str(own) for own in given]
        raise ValueError('give a number of clients, or their names in a list, such as ["CA"].')

    @model_validator(mode="after")
    def _rows_are_newcomers(self) -> Self:
        if self.newcomer_rows and not self.newcomers:
            raise ValueError("newcomer_rows is for held-out clients. Set compare.newcomers too")
        return self


class GateSettings(Settings):
    worst: float | None = None
    spread: float | None = Field(default=None, ge=0)
    loss: float | None = None


class ReportSettings(Settings):
    html: bool = True
    tensorboard: bool = False
    contributions: bool | None = None
    groups: dict[str, Annotated[list[str], Field(min_length=1)]] = Field(default_factory=dict)


class ModelSettings(Settings):
    name: str | Annotated[list[str], Field(min_length=1)] | None = None
    hidden: list[Annotated[int, Field(ge=1)]] | None = None
    clients: dict[str, str] = Field(default_factory=dict)
    outputs: Literal["auto", "scores"] = "auto"

    @model_validator(mode="after")
    def _hidden_has_a_use(self) -> Self:
        takers = {"mlp", "mlp-bn", *FAMILIES}.intersection(map(str.lower, self.in_use))
        if self.hidden is not None and self.names and not takers:
            raise ValueError(
                'model.hidden gives the widths of "mlp", which no client has. Remove it'
            )
        return self

    @property
    def names(self) -> list[str]:
        """The models that are dealt to the clients in turn."""
        return [self.name] if isinstance(self.name, str) else self.name or []

    def of(self, number: int, client: str) -> str:
        return self.clients.get(client) or self.names[number % len(self.names)]

    @property
    def in_use(self) -> set[str]:
        """Those that are dealt, and those of named clients."""
        return {*self.names, *self.clients.values()}


class CommonOptions(Settings):
    """Options of any method, unless its recipe has one of that name."""

    correction_mu: Positive | None = None
    weighting: Literal["size", "equal", "validation"] = "size"
    server_optimizer: Optimizer | None = None
    server_lr: Positive | None = None
    server_momentum: Momentum | None = None
    server_clip: Positive | None = None


class MethodSettings(Settings):
    """The method's own options sit beside its name, and are checked against its recipe."""

    model_config = ConfigDict(extra="allow")

    name: str | None = None
    correction: str | None = None

    @property
    def label(self) -> str:
        """Its name for people, such as "fedper+spc"."""
        return label(self.name or "") + (f"+{self.correction}" if self.correction else "")

    @property
    def options(self) -> dict[str, Any]:
        return {key: value for key, value in (self.model_extra or {}).items() if value is not None}


class TrainSettings(Settings):
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: float | None = Field(default=None, gt=0, le=1e6)
    batch_size: int = Field(default=32, ge=1)
    epochs: int = Field(default=1, ge=1)
    steps: int | None = Field(default=None, ge=1)
    momentum: float = Field(default=0.0, ge=0, lt=1)
    weight_decay: float | None = Field(default=None, ge=0, le=1e6)
    clip: float | None = Field(default=None, gt=0)
    dtype: Literal["float32", "float64"] = "float32"

    @model_validator(mode="after")
    def _momentum_is_sgds(self) -> Self:
        if self.momentum and self.optimizer != "sgd":
            raise ValueError('momentum belongs to optimizer = "sgd". Remove one of the two')
        return self

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs != 1:
            raise ValueError("steps and epochs both say how long a client trains. Remove one")
        return self


class EngineSettings(Settings):
    executor: Literal["processes", "inline", "ray"] = "processes"
    address: str | None = None
    stack: bool = True
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    mixed_precision: bool = False


class Experiment(Settings):
    seed: int = Field(default=0, ge=0, lt=2**63)
    rounds: int | None = Field(default=None, ge=1)
    metric: str | None = None
    baselines: list[Annotated[Baseline, Field(strict=False)]] = Field(default=[ALONE])
    fallback: bool = False
    trees: bool | Literal["auto"] = "auto"
    data: DataSettings = Field(default_factory=DataSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    method: MethodSettings = Field(default_factory=MethodSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    schedule: ScheduleSettings = Field(default_factory=ScheduleSettings)
    clock: ClockSettings | None = None
    faults: FaultSettings = Field(default_factory=FaultSettings)
    uplink: UplinkSettings = Field(default_factory=UplinkSettings)
    downlink: DownlinkSettings = Field(default_factory=DownlinkSettings)
    engine: EngineSettings = Field(default_factory=EngineSettings)
    compare: CompareSettings = Field(default_factory=CompareSettings)
    gate: GateSettings = Field(default_factory=GateSettings)
    report: ReportSettings = Field(default_factory=ReportSettings)

    @model_validator(mode="after")
    def _one_precision(self) -> Self:
        if self.engine.mixed_precision and self.train.dtype != "float32":
            raise ValueError("engine.mixed_precision would undo train.dtype. Remove one of the two")
        return self

    def plain(self) -> dict[str, Any]:
        """What TOML or JSON can hold, and `model_validate` reads back."""
        return self.model_dump(mode="json", exclude_none=True)

    def masked_under(self, methods: Collection[str]) -> Self:
        """With `uplink.secure = "auto"` settled, for sites that mask under these methods."""
        if self.uplink.secure != "auto":
            return self
        name = baseline_of(self.method.name) or label(self.method.name or "")
        return self.but(uplink={"secure": name in map(label, methods)})

    def but(self, **changes: Any) -> Self:
        """A copy with other values. A dict changes keys inside its section."""
        for key, value in changes.items():
            if isinstance(value, dict):
                changes[key] = getattr(self, key).model_copy(update=value)
        return self.model_copy(update=changes)
