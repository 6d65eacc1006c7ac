"""Further splits of the same rows, so that each row is a test row in one of them."""

from collections.abc import Sequence

import numpy as np

from unalike.core.errors import InputError
from unalike.core.seeds import derive
from unalike.data.settings import DataSettings
from unalike.data.splits import draw_splits
from unalike.data.table import Ints

_TEST = 2


def count_folds(shares: Sequence[float]) -> int:
    return round(sum(shares) / shares[_TEST]) if shares[_TEST] else 1


def check_fold(settings: DataSettings, drawn: bool) -> None:
    if not settings.fold:
        return
    if not drawn or isinstance(settings.split, str):
        raise InputError("data.fold needs a split that is drawn, not given or by time. Remove it.")
    if settings.fold >= (count := count_folds(settings.split)):
        raise InputError(f"data.split has {count} folds, from 0. Lower data.fold.")


def draw_fold(
    shares: Sequence[float], names: Sequence[str], owner: Ints, labels: Ints, seed: int, fold: int
) -> Ints:
    """As `draw_splits`, which gives fold 0. A later one tests on rows that no earlier one did."""
    splits = draw_splits(shares, names, owner, labels, seed)
    untested = np.flatnonzero(splits != _TEST)

    def draw(among: Ints, own: Sequence[float], *key: int | str) -> Ints:
        if not len(among):
            return among
        return draw_splits(own, names, owner[among], labels[among], derive(seed, *key))

    for earlier in range(1, fold + 1):
        later = count_folds(shares) - 1 - earlier
        tested = draw(untested, [later, 0, 1], earlier) == _TEST if later else untested >= 0
        splits = np.zeros_like(splits)
        splits[untested[tested]], untested = _TEST, untested[~tested]
    if fold:
        rest = np.flatnonzero(splits != _TEST)
        splits[rest] = draw(rest, [*shares[:_TEST], 0], fold, "rest")
    return splits
