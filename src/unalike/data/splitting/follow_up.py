"""Inputs that are known only after the outcome: its follow-up time, or its event by some day.

Follow-up ends early only for those who have the event. So their times start near zero, while most
of the others are followed for about as long as the study lasts. A measurement that predicts well
seldom has both marks. Each client judges its own rows, and the user has the last word.
"""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from unalike.core.errors import InputError, listed, quoted
from unalike.core.metrics import placements
from unalike.data.splitting.outcomes import read_events
from unalike.data.splitting.people import ParsedSource
from unalike.data.table.names import heading
from unalike.data.table.parsing import Floats
from unalike.data.table.table import Ints

_FEWEST, _MOST = 20, 20_000
"""The people with each outcome that it takes to judge, and the most in all that are looked at."""
_SHARES = np.array([0.05, 0.1, 0.25, 0.5, 0.75, 0.98])
_UNIT = "(time|days?|weeks?|months?|years?|yrs)"
_FOLLOW_UP = re.compile(
    f"time|tte|(.*_)?(follow_?up|fu|surv|survival|os|pfs|dfs|rfs|event|censor)_?{_UNIT}(_.*)?"
    f"|follow_?up|{_UNIT}_(of_)?(follow_?up|followed|survived)"
    f"|{_UNIT}_?(to|until|2)_?(death|event|relapse|recurrence|failure|default|churn|last_.*)"
)


def refuse_follow_up(parsed: ParsedSource, inputs: Sequence[str], clients: Sequence[Ints]) -> None:
    """`clients` has the training rows of each, one for each person, and then those of all."""
    cells, settings = parsed.cells, parsed.settings
    # Among many small clients, an honest column would have the shape at one of them by chance.
    for rows in (own for own in sorted(clients, key=len)[-2:] if len(own) >= 2 * _FEWEST):
        rows = rows[:: len(rows) // _MOST + 1]
        if settings.event:
            _refuse_early_events(parsed, inputs, rows)
        y = cells.as_numbers([parsed.target], rows)[0]
        sides = rows[y == y.min()], rows[y == y.max()]
        if settings.outcome or sum(map(len, sides)) != len(rows) or min(map(len, sides)) < _FEWEST:
            continue
        places = [cells.index(name) for name in inputs]
        a, b = (cells.values[np.ix_(places, own)] for own in sides)
        found = could_be_follow_up(a, b)
        for at, name in enumerate(inputs):
            if found[at] or (_FOLLOW_UP.fullmatch(heading(name)) and _differ(a[at], b[at])):
                raise _make_refusal(cells.table.place(int(rows.min())), parsed.target, name)


def could_be_follow_up(ours: Floats, theirs: Floats) -> NDArray[np.bool_]:
    """For each column, from its values under two outcomes, either of which may be the event."""
    ranked = [np.sort(own, axis=1) for own in (ours, theirs)]
    return _end_early(*ranked) | _end_early(*ranked[::-1])


def _end_early(events: Floats, others: Floats) -> NDArray[np.bool_]:
    """Whether each column could be these events' follow-up. Each is sorted, with gaps last."""
    _, first, early, middle, late, last = _find_quantiles(events)
    least, low, lower, centre, upper, end = _find_quantiles(others)
    varied = (np.diff(events, axis=1) > 0).sum(1) >= 4
    # Times thin out smoothly from zero. An amount that many lack, such as a garage's area, leaps.
    zeros, small = (events == 0).sum(1), ((events > 0) & (2 * events <= middle[:, None])).sum(1)
    from_zero = varied & (events[:, 0] >= 0) & (zeros < small)
    thinning = (first <= 0.3 * middle) & (early <= 0.37 * late)
    to_the_end = (low > middle) & (lower >= 0.4 * upper)
    # A target such as death within 14 days cuts the times in two, however the others' spread.
    cut = (least >= last) & (first <= 0.5 * middle) & (lower >= 2 * last)

    def find_density(start: Floats, stop: Floats) -> Floats:
        inside = ((own >= start[:, None]) & (own <= stop[:, None]) for own in (events, others))
        return sum(own.sum(1) for own in inside) / np.maximum(stop - start, 1e-12)

    # Rows pile up where a study ends, and are sparse before that. A measurement that a target only
    # follows is spread evenly.
    usual = find_density(early, late)
    pile, gap = find_density(lower, upper), find_density(last, lower)
    cut &= (np.fmax(pile, find_density(centre, end)) >= 2.5 * usual) | (gap <= 0.3 * usual)
    return from_zero & ((thinning & to_the_end & (pile >= 1.6 * usual)) | cut)


def _find_quantiles(ranked: Floats) -> Floats:
    """As (shares, columns). They are NaN for a column with too few values."""
    counts = (~np.isnan(ranked)).sum(1, keepdims=True)
    found = np.take_along_axis(ranked, (counts * _SHARES).astype(np.int64), axis=1)
    return np.where(counts >= _FEWEST, found, np.nan).T


def _differ(ours: Floats, theirs: Floats) -> bool:
    """Whether times that are named as follow-up tell the outcomes apart, beyond chance."""
    ours, theirs = (own[~np.isnan(own)] for own in (ours, theirs))
    if min(len(ours), len(theirs)) < _FEWEST or min(ours.min(), theirs.min()) < 0:
        return False
    error = np.sqrt((1 / len(ours) + 1 / len(theirs)) / 12)
    return bool(abs(placements(ours, theirs)[0].mean() - 0.5) > max(0.1, 3.5 * error))


def _make_refusal(place: str, target: str, column: str) -> InputError:
    name = quoted(column)
    return InputError(
        f"{place}, and on: {name} looks like the time for which each row was followed for "
        f"{quoted(target)}. Follow-up ends at the event, so it gives the target away, and is not "
        f"known when a prediction is wanted. To model the time to the event, set data.target = "
        f"{name} and data.event = {quoted(target)}. To keep this target, set data.ignore = "
        f"[{name}]. If it is truly known before the target is, set data.confirm = [{name}]."
    )


def _refuse_early_events(parsed: ParsedSource, inputs: Sequence[str], rows: Ints) -> None:
    """Under survival: a column of two values, one of which marks the events up to some time."""
    cells, outcome = parsed.cells, parsed.settings.name_outcome(parsed.target)
    rows = rows[cells.values[cells.index(parsed.target), rows].argsort(kind="stable")]
    seen, names = read_events(outcome, cells, rows) == 1, []
    if min(seen.sum(), (~seen).sum()) < _FEWEST:
        return
    for name, values in zip(inputs, cells.as_numbers(inputs, rows)):
        # A cell that is filled only after an event gives it away too.
        ends = np.fmin.reduce(values), np.fmax.reduce(values)
        marks = [values == end for end in ends] + [np.isnan(values), ~np.isnan(values)]
        if any(_marks_events(own, seen) for own in marks):
            names.append(name)
    if names:
        written = f"[{', '.join(map(quoted, names))}]"
        raise InputError(
            f"{cells.table.place(int(rows.min()))}, and on: the event {quoted(outcome.event)}, or "
            f"whether it came by some time, is all but copied in {listed(names)}, so every score "
            f"would be flattered. To leave it out, set data.ignore = {written}. If it is truly "
            f"known at the start of follow-up, set data.confirm = {written}."
        )


def _marks_events(marked: NDArray[np.bool_], seen: NDArray[np.bool_]) -> bool:
    """Whether, of rows in the order of their times, the first events are marked and no others."""
    if (count := marked.sum()) < _FEWEST or (marked & ~seen).sum() > 0.1 * (~seen).sum():
        return False
    wrong = count + (1 - 2 * marked[seen].astype(np.int64)).cumsum().min()
    return bool(wrong <= 0.07 * count)
