"""Numbers that one client writes in other units than the rest. Each client judges its own.

Other units shift a column's logarithms far, and leave their spread as it is.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from unalike.core.errors import InputError, quoted
from unalike.data.table.parsing import Floats

FEWEST_VALUES = 10
"""A column with fewer different values at a client is a count or a trait of that client."""
_LEAST_SHIFT, _SPREADS = np.log(1.75), 2.5
_CONVERSIONS = np.log([2.205, 2.54, 3.281, 7, 10, 12, 18.02, 24, 38.67, 60, 88.4, 100, 1e3, 1e6])


def levels(counts: Floats, logs: Floats, squares: Floats) -> list[Floats]:
    """What a client adds so that two camps can be found: 1, its logarithms' variance, and four
    powers of their mean. All follow from the sums that it sends anyway.
    """
    says = counts >= FEWEST_VALUES
    means = logs / np.maximum(counts, 1)
    variances = squares / np.maximum(counts, 1) - means**2
    return [
        np.where(says, own, 0.0)
        for own in (np.ones_like(means), variances, means, means**2, means**3, means**4)
    ]


def shifts(own: Floats, everyone: Floats, signed: NDArray[np.bool_]) -> Floats:
    """For each column, the logarithm of the factor by which `own` seems to be off, or 0.

    Both have the count of numbers that are not 0, the sums of their logarithms and of the squares
    of those, and then the `levels`. Numbers that are `signed` lie around 0, so that their ranges
    overlap in any units.
    """
    with np.errstate(all="ignore"):
        counts, logs, squares = np.stack([own[:3], everyone[:3] - own[:3]], axis=1)
        means = logs / counts
        spreads = np.sqrt(squares / counts - means**2)
        shift, widest = means[0] - means[1], spreads.max(0)
        wide = signed & (np.abs(shift) > np.log(4) + widest / np.sqrt(counts.min(0)))
        others = (everyone[5:7] - own[5:7]) / (everyone[3] - own[3])
        # Among clients that all differ, one is bound to be the farthest.
        alone = shift**2 > 16 * np.nan_to_num(others[1] - others[0] ** 2)
        far = (wide | _are_far(shift, widest)) & _are_alike(*spreads) & alone

        # Where several clients share each unit, the rest are a mixture.
        clients = everyone[3]
        within, first, second, third, fourth = everyone[4:] / clients
        between = second - first**2
        skew = (third - 3 * first * between - first**3) / between**1.5
        peak = (fourth - 4 * first * third + 6 * first**2 * second - 3 * first**4) / between**2
        # Kurtosis is skew squared plus 1 just where the clients' means are two points.
        gap = np.sqrt(between * (skew**2 + 4))
        scatter = np.sqrt(np.maximum(peak - skew**2 - 1, 0)) * between / gap
        camps = (clients > 2.5) & (10 * scatter < gap) & _are_far(gap, np.sqrt(within))
        side = np.sign(means[0] - first)
        outnumbered = (side * skew > -0.1) & _are_alike(spreads[0], np.sqrt(within))
        found = np.where(camps, side * gap * outnumbered, shift * far)
        return np.where((counts >= FEWEST_VALUES).all(0), np.nan_to_num(found), 0)


def shift_from(values: Floats, mean: float, spread: float) -> float:
    """As `shifts`, for a client that knows only the agreed mean and spread."""
    with np.errstate(all="ignore"):
        means = np.array([values.mean(), mean])
        shift, spreads = np.log(means[0] / means[1]), np.abs([values.std(), spread] / means)
    return float(shift) if _are_far(shift, spreads.max()) and _are_alike(*spreads) else 0.0


def is_conversion(shift: float) -> bool:
    """Targets truly differ tenfold, as pay does. So there only a known factor counts."""
    return bool(np.abs(_CONVERSIONS - abs(shift)).min() < 0.06)


def other_units(client: str, found: Mapping[str, float]) -> InputError:
    ratios = [f"{quoted(name)} is about {np.exp(shift):.3g} times" for name, shift in found.items()]
    return InputError(
        f"At {quoted(client)}, {' and '.join(ratios[:8])} what it is at other clients, and the "
        "values barely overlap, as if in other units. Convert the file that is wrong. If the "
        f"difference is real, set data.confirm = [{', '.join(map(quoted, found))}]."
    )


def _are_far(shift: Floats, spread: Floats) -> NDArray[np.bool_]:
    return np.abs(shift) > np.maximum(_LEAST_SHIFT, _SPREADS * spread)


def _are_alike(ours: Floats, theirs: Floats) -> NDArray[np.bool_]:
    return np.minimum(ours, theirs) > np.maximum(np.maximum(ours, theirs) / 3, 1e-4)
