"""Columns that identify someone, judged by their names and by one client's cells."""

import re
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from unalike.data.names import TRUTH, heading
from unalike.data.parsing import MISSING, NUMBER, WORD, YES_NO, Bytes, Floats
from unalike.data.settings import DataSettings
from unalike.data.table import Ints, Table, factorised

HANDFUL = 20
"""With no more values than this, a column such as `ward_id` is a category."""

ID = re.compile(
    r"(?i:(.*[ _.-]|patient|subject|customer|user|record|row|case)?(id|uuid|guid|mrn))"
    r"|.*[a-z](Id|ID)|(?i:id[ _.-].*)"
)
SERIAL = re.compile(
    r"(.*[ _.-])?(no|nr|num|number|index|idx|key|code|#)\.?|row|record|patient|case|account"
    r"|(?-i:.*[a-z](No|Nr|Number))|.*(nummer|nr\.?|编号|序号)|n°.*|obs|row(names?|num)|level_0",
    re.IGNORECASE,
)
_WHO = (
    "patient|patienten|pat|person|participant|subject|subj|individual|respondent|customer|user"
    "|member|student|pupil|employee|donor"
)
_PERSON = re.compile(
    rf"(.*_)?(({_WHO})_?(id|uuid|guid|no|nr|number|nummer|code|key|name|#)|mrn|ssn|usubjid)"
    rf"|id_({_WHO})|nhs_?(no|number)|medical_?record_?(no|number)|patient|participant|person"
)
_MAYBE_PERSON = re.compile(rf"{_WHO}|(full_?)?name|e_?mail|pid")
_CONTACT = re.compile(
    r"(.*_)?((first|last|given|family|sur|fore|full)_?name|e_?mail(_?address)?"
    r"|(tele)?phone_?(no|number))"
)
_NOBODY = [*(word.lower() for word in MISSING), *TRUTH]


@dataclass(frozen=True)
class Identifier:
    """A column that may name each row's person, where a client has `fewest` different `codes`.

    A code of -1 names nobody. `marks` has the cells that may instead say yes or no, as 1 and 0.
    """

    codes: Ints
    marks: NDArray[np.bool_]
    fewest: int
    certain: bool

    def picked(self, rows: Ints) -> "Identifier":
        return Identifier(self.codes[rows], self.marks[rows], self.fewest, self.certain)


def read_identifiers(table: Table, settings: DataSettings) -> dict[str, Identifier]:
    """Ignored columns count too, since their rows are still those of one person."""
    if not settings.controlled or settings.group or settings.ratings:
        return {}
    roles, found = set(map(heading, settings.roles.values())), {}
    categories = settings.schema.categories if settings.schema else settings.categories
    forced = set(map(heading, categories))
    for name in table.columns:
        plain = _plain(name)
        certain = bool(_PERSON.fullmatch(plain))
        if heading(name) in (roles if certain else roles | forced):
            continue
        if certain or plain == "id":
            fewest = 1
        elif _MAYBE_PERSON.fullmatch(plain):
            fewest = settings.min_count
        elif ID.fullmatch(name):
            fewest = HANDFUL + 1
        else:
            continue
        text = table.text(name).str.to_lowercase().str.strip_suffix(".0")
        nobody = text.is_in(_NOBODY) | text.str.contains(r"^-?[0-9]*[.,][0-9]+(e0)?$")
        marks = text.is_in(["0", "1"]).to_numpy() & bool(re.fullmatch(_WHO, plain))
        codes = np.where(nobody.to_numpy(), -1, factorised(text)[1])
        found[name] = Identifier(codes, marks, fewest, certain)
    return found


def person_column(identifiers: dict[str, Identifier], train: Ints, rows: Ints) -> str | None:
    """The likeliest to name the people of one client's `rows`, if any of those has several."""
    ranked = []
    for name, column in identifiers.items():
        codes, named = column.codes[rows], column.codes[train]
        distinct = len(np.unique(named[named >= 0]))
        if distinct < column.fewest or (distinct == 2 and column.marks[train][named >= 0].all()):
            continue
        repeats = len(np.unique(codes[codes >= 0])) < np.count_nonzero(codes >= 0)
        if repeats or column.certain:
            ranked.append((not column.certain, column.fewest, not repeats, distinct, name))
    return min(ranked)[-1] if ranked and not min(ranked)[2] else None


@lru_cache(maxsize=1 << 18)
def may_identify(name: str) -> bool:
    return bool(is_personal(name) or ID.fullmatch(name) or SERIAL.fullmatch(name))


def identifies(name: str, kinds: Bytes, values: Floats, distinct: int) -> bool:
    """Whether one client's cells of this column, with so many different texts, are identifiers."""
    filled, numbers = np.count_nonzero(kinds >= WORD), values[kinds >= NUMBER]
    answers = np.count_nonzero(kinds == YES_NO) + np.count_nonzero((numbers == 0) | (numbers == 1))
    whole = np.count_nonzero(numbers == np.floor(numbers))
    if answers == filled or (len(numbers) == filled and whole < filled):
        return False
    if is_personal(name):
        return True
    if ID.fullmatch(name):
        return bool(whole == filled or distinct > HANDFUL)
    return bool(SERIAL.fullmatch(name) and whole == filled == distinct >= HANDFUL)


def is_personal(name: str) -> bool:
    """Whether the name says that the column identifies people, and not other things."""
    plain = _plain(name)
    return bool(_PERSON.fullmatch(plain) or _CONTACT.fullmatch(plain) or plain == "name")


def _plain(name: str) -> str:
    return heading(name).replace("-", "_")
