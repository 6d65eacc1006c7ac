"""Columns that identify someone, judged by their names and by one client's cells."""

import re
from functools import lru_cache

import numpy as np

from unalike.data.config.settings import DataSettings
from unalike.data.table.names import DOTS, MISSING, TRUTH, heading
from unalike.data.table.parsing import NUMBER, WORD, YES_NO, Bytes, Floats
from unalike.data.table.table import Table, factorised
from unalike.disclosure.persons import (
    FRACTION,
    HANDFUL,
    ID,
    Identifier,
    is_personal,
    rank_of,
)

SERIAL = re.compile(
    r"(.*[ _.-])?(no|nr|num|number|index|idx|key|code|#)\.?|row|record|patient|case|account"
    r"|(?-i:.*[a-z](No|Nr|Number))|.*(nummer|nr\.?|编号|序号)|n°.*|obs|row(names?|num)|level_0",
    re.IGNORECASE,
)
_NOBODY = [*(word.lower() for word in MISSING), *DOTS, *TRUTH]


def read_identifiers(table: Table, settings: DataSettings) -> dict[str, Identifier]:
    """Ignored columns count too, since their rows are still those of one person."""
    if not (settings.controlled or settings.guarded) or settings.group or settings.spec.has_users:
        return {}
    roles, found = set(map(heading, settings.roles.values())), {}
    categories = settings.schema.categories if settings.schema else settings.categories
    forced = set(map(heading, categories))
    for name in table.columns:
        rank = rank_of(name, heading(name) in forced)
        if rank is None or heading(name) in roles:
            continue
        given = table.text(name)
        text = (lowered := given.str.to_lowercase()).str.strip_suffix(".0")
        nobody = text.is_in(_NOBODY) | text.str.contains(FRACTION)
        (words, codes), lower = factorised(text), (given == lowered).to_numpy()
        codes = np.where(nobody.to_numpy(), -1, codes)
        found[name] = Identifier(name, rank, words.to_list(), codes, lower)
    return found


@lru_cache(maxsize=1 << 18)
def may_identify(name: str) -> bool:
    return bool(is_personal(name) or ID.fullmatch(name) or SERIAL.fullmatch(name))


def identifies(name: str, kinds: Bytes, values: Floats, distinct: int, ordinary: bool) -> bool:
    """Whether one client's cells of this column, with so many different texts, are identifiers.

    `ordinary` says that they hold kinds of people, whatever the name suggests.
    """
    filled, numbers = np.count_nonzero(kinds >= WORD), values[kinds >= NUMBER]
    answers = np.count_nonzero(kinds == YES_NO) + np.count_nonzero((numbers == 0) | (numbers == 1))
    whole = np.count_nonzero(numbers == np.floor(numbers))
    if answers == filled or (len(numbers) == filled and whole < filled):
        return False
    if is_personal(name) and not ordinary:
        return True
    if ID.fullmatch(name):
        return bool(whole == filled or distinct > HANDFUL)
    return bool(SERIAL.fullmatch(name) and whole == filled == distinct >= HANDFUL)
