"""An input that is the target in other words or units. Each client judges its own rows."""

import math

import numpy as np
from numpy.typing import NDArray

from unalike.core.errors import InputError, listed, quoted
from unalike.data.splitting.assignment import SplitDataset, input_columns
from unalike.data.table.parsing import WORD, Floats
from unalike.data.table.table import Ints

_FEWEST_ROWS, _MOST_ROWS, _GOOD_TEST = 30, 400, 0.93
_MOST_CLASSES = _FEWEST_STEPS = 20


def refuse_leaks(dataset: SplitDataset) -> None:
    cells, target, settings, layout = (
        dataset.cells,
        dataset.target,
        dataset.settings,
        dataset.layout,
    )
    if not (
        inputs := [c for c in input_columns(dataset.source, settings) if not settings.confirms(c)]
    ):
        return
    # Clients too small to tell by themselves may do so together.
    trained = [*layout.train_by_client.values(), *[layout.train] * (len(layout.names) > 1)]
    clients = [*map(dataset.people.one_row_each, trained)]
    # So many in a row would be right by chance at hardly any client, if a test is a good one.
    streak = math.log(0.05 / len(clients)) / math.log(_GOOD_TEST)
    for rows in (rows for rows in clients if len(rows) >= _FEWEST_ROWS):
        y = cells.as_numbers([target], rows)[0]
        order = np.argsort(y, kind="stable")
        rows, y = rows[order], y[order]
        starts = np.flatnonzero(np.diff(y, prepend=np.nan) != 0)
        sizes = np.diff(starts, append=len(y))
        if len(starts) > _MOST_CLASSES and (cells.kinds[cells.index(target), rows] != WORD).all():
            some = starts[:: len(starts) // _MOST_ROWS + 1]
            leaking = _rise_together(cells.as_numbers(inputs, rows[some]), y[some])
        elif len(y) - sizes.max() >= 10 and len(y) - len(starts) >= 20:
            label = np.arange(len(starts)).repeat(sizes)
            kept = np.arange(len(y)) - starts[label] < max(_MOST_ROWS // len(starts), 5)
            numbers = cells.as_numbers(inputs, rows[kept])
            # A cell that is filled for just one class gives that away too.
            forms = numbers, np.isnan(numbers) * 1.0
            leaking = np.logical_or(*(_follow_classes(own, label[kept], streak) for own in forms))
        else:
            continue
        if names := [inputs[at] for at in np.flatnonzero(leaking).tolist()]:
            written = f"[{', '.join(map(quoted, names))}]"
            raise InputError(
                f"{cells.table.place(int(rows.min()))}, and on: the target {quoted(target)} is all "
                f"but copied in {listed(names)}, so any model would seem perfect. To leave it out, "
                f"set data.ignore = {written}. If it is truly known before the target is, set "
                f"data.confirm = {written}."
            )


def _rise_together(numbers: Floats, y: Floats) -> NDArray[np.bool_]:
    """Whether each column is the rising `y` on another scale, or but for rounding."""
    with np.errstate(all="ignore"):
        steps, known = np.diff(numbers, axis=1), ~np.isnan(numbers)
        up, down = (steps > 0).sum(1), (steps < 0).sum(1)
        ordered = (np.maximum(up, down) >= _FEWEST_STEPS) & (50 * np.minimum(up, down) <= up + down)
        counts = known.sum(1, keepdims=True)
        ours, theirs = (
            np.where(known, own - np.where(known, own, 0).sum(1, keepdims=True) / counts, 0)
            for own in (numbers, y)
        )
        left = 1 - (ours * theirs).sum(1) ** 2 / (ours**2).sum(1) / (theirs**2).sum(1)
    # One wild row would make any two columns correlate.
    return ordered | ((left < 1e-5) & (np.abs(up - down) >= _FEWEST_STEPS))


def _follow_classes(numbers: Floats, label: Ints, streak: float) -> NDArray[np.bool_]:
    """Whether each column has a value of its own for each class. `label` rises from 0."""
    starts, known = np.flatnonzero(np.diff(label, prepend=-1)), ~np.isnan(numbers)
    with np.errstate(all="ignore"):
        counts = np.add.reduceat(known, starts, axis=1, dtype=np.int64)
        low, high = (end.reduce(numbers, axis=1, keepdims=True) for end in (np.fmin, np.fmax))
        values = np.where(known, (numbers - low) / (high - low), 0)
        sums, squares = np.add.reduceat(values, starts, axis=1), (values**2).sum(1)
        means, filled = sums / counts, counts.sum(1)
        within = squares - np.nansum(sums * means, axis=1)
        left = within / (squares - sums.sum(1) ** 2 / filled)
        distinct = np.fmin.reduce(np.diff(np.sort(means, axis=1)), axis=1) > 1e-9
    # A yes or no that is wrong in one row of forty leaves a tenth unexplained.
    marks = (len(starts) == 2) & ((values == 0) | (values == 1)).all(1)
    enough = (filled - counts.max(1) >= 10) & (filled >= _FEWEST_ROWS)
    # It takes some 25 more rows to make up for each wrong one.
    enough &= ~marks | (filled >= streak + 25 * left * filled / 4)
    return enough & distinct & (left <= np.where(marks, 0.1, 0.003))
