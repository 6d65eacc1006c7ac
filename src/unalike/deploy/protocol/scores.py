"""A site's reply to the last task: its scores, if it lets them leave."""

from typing import Annotated

from pydantic import Field

from unalike.core.metrics import Metric
from unalike.deploy.protocol.tasks import RowCount, WireModel, Words
from unalike.study.evaluation.paired import BLOCKS, Gain

_Figure = Annotated[float, Field(ge=-1e100, le=1e100)]
_Variance = Annotated[_Figure, Field(ge=0)]
_Degrees = Annotated[_Figure, Field(ge=1)]
_Share = Annotated[float, Field(ge=0, le=1 + 1e-9)]
_Interval = Annotated[list[_Figure], Field(min_length=2, max_length=2)]
# With so many degrees of freedom, Student's t is the normal distribution.
_NORMAL = 1e9


class SharedScore(WireModel):
    """`variance` and what follows are as in `Gain`, where `doubt` is its `adjustment`.

    `score_error` is the variance and the degrees of the score itself.
    A record of format 1 has `parts` instead: shares of the variance, each with its degrees.
    """

    score: _Figure | None = None
    alone: _Figure | None = None
    gain: _Figure | None = None
    variance: _Variance | None = None
    degrees: _Degrees = 1.0
    doubt: _Variance = 0.0
    blocks: Annotated[list[_Figure], Field(min_length=BLOCKS, max_length=BLOCKS)] | None = None
    parts: list[tuple[_Variance, _Degrees]] | None = None
    score_error: tuple[_Variance, _Degrees] | None = None

    def to_score(self) -> Gain | None:
        return None if self.score is None else Gain(self.score, *self.score_error or [None])

    def to_gain(self, metric: Metric) -> Gain | None:
        if self.gain is None:
            return None
        if not self.parts:
            return Gain(self.gain, self.variance, self.degrees, self.doubt, self.blocks)
        variance = sum(part for part, _ in self.parts)
        if metric.adjustment:
            doubt = sum(metric.adjustment(df + 1) / (df * (df + 1)) for _, df in self.parts)
            return Gain(self.gain, variance, _NORMAL, doubt)
        # Welch and Satterthwaite's degrees of freedom.
        inverse = sum((part / variance) ** 2 / df for part, df in self.parts) if variance else 1
        return Gain(self.gain, variance, 1 / inverse)


class SharedBin(WireModel):
    rows: Annotated[RowCount, Field(ge=1)]
    weight: Annotated[_Figure, Field(gt=0)]
    predicted: _Share
    observed: _Share


class SharedCalibration(WireModel):
    """As in the results, without the curve."""

    predicted: _Share
    observed: _Share
    observed_interval: _Interval | None = None
    intercept: _Figure | None = None
    intercept_interval: _Interval | None = None
    slope: _Figure | None = None
    slope_interval: _Interval | None = None


class SharedCurve(SharedCalibration):
    """With the curve."""

    rows: RowCount
    people: Annotated[RowCount, Field(ge=1)]
    curve: Annotated[list[SharedBin], Field(min_length=1, max_length=10)]


class SharedScores(WireModel):
    """A site that chose only its own models gives the best federated one's score as `evidence`."""

    final: SharedScore
    evidence: SharedScore | None = None
    test: RowCount
    digest: Words | None = None
    choice: dict[Words, Annotated[float, Field(ge=0, le=1)]] | None = None
    methods: dict[Words, SharedScore] = Field(default_factory=dict)
    calibration: SharedCurve | None = None
    cases: dict[Words, SharedScore] = Field(default_factory=dict)


class SharedExternal(WireModel):
    """Of an `ExternalScore`. It is empty where that rests on too few people."""

    score: _Figure | None = None
    interval: _Interval | None = None
    rows: RowCount | None = None
    digest: Words | None = None
    calibration: SharedCalibration | None = None


class Validated(WireModel):
    shared: SharedExternal | None = None


class Closed(WireModel):
    shared: SharedScores | None = None
