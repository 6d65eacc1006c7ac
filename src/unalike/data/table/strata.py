"""The columns of `data.report_by`, whose values group the rows when they are scored."""

from collections.abc import Sequence

import numpy as np

from unalike.core.errors import InputError, quoted
from unalike.data.table.names import canonical, natural, spellings
from unalike.data.table.table import Ints, Table

Strata = dict[str, tuple[list[str], Ints]]
"""For each column, its values, and each row's index among them."""

_MOST_VALUES = 50


def read_strata(table: Table, columns: Sequence[str]) -> Strata:
    found = {}
    for name in (table.require(column, "data.report_by") for column in columns):
        words, codes = table.distinct(name)
        spelled = spellings(dict(zip(words, np.bincount(codes).tolist())))
        if len(spelled) > _MOST_VALUES:
            raise InputError(
                f"data.report_by: {quoted(name)} has {len(spelled):,} different values, and "
                f"at most {_MOST_VALUES} can be shown. Add a column with fewer, such as age bands."
            )
        keys = sorted(spelled, key=natural)
        places = np.array([keys.index(canonical(word)) for word in words])
        found[name] = [spelled[key] or "(empty)" for key in keys], places[codes]
    return found
