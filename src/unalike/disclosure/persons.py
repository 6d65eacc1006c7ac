"""Which column of a table says whose each row is, judged by its name and by one client's cells."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

HANDFUL = 20
"""With no more values than this, a column such as `ward_id` is a category."""
_VERY_MANY = 25
"""The rows for each value from which a column of a doubtful name may be something else."""

ID = re.compile(
    r"(?i:(.*[ _.-]|patient|subject|customer|user|record|row|case)?(id|uuid|guid|mrn))"
    r"|.*[a-z](Id|ID)|(?i:id[ _.-].*)"
)
SERIAL = re.compile(
    r"(.*[ _.-])?(no|nr|num|number|index|idx|key|code|#)\.?|row|record|patient|case|account"
    r"|(?-i:.*[a-z](No|Nr|Number))|.*(nummer|nr\.?|编号|序号)|n°.*|obs|row(names?|num)|level_0",
    re.IGNORECASE,
)
FRACTION = r"^-?[0-9]*[.,][0-9]+(e0)?$"
"""A cell that is a measurement, and so names nobody."""

_PATIENT = "patient|paciente|paziente|patiente|patiënt|pacient|pacjent|пациент|患者|病人|환자"
WHO = (
    f"{_PATIENT}|patienten|pat|person|participant|subject|subj|individual|respondent|customer|user"
    "|member|student|pupil|employee|donor|proband|teilnehmer|kunde|sujet|personne|participante"
    "|sujeto|persona|soggetto|deelnemer|hasta"
)
_OWNER = (
    f"{WHO}|pt|bene|beneficiary|enrol|enrollee|personen|probanden|kunden|versicherten|pacjenta"
    "|пациента|受试者|被験者"
)
_NUMBER = (
    "id|uuid|guid|no|nr|nbr|num|number|nummer|n[uú]m[eé]ro|n°|code?|c[oó]digo|codice"
    "|identifier|identifiant|pseudonym|номер|код"
)
_PERSON = re.compile(
    rf"(.*_)?(({_OWNER})_?({_NUMBER}|idn|key|sk|name|#|编号|号|番号|번호|姓名)|ssn|usubjid|empi)"
    rf"|(.*_)?mrn(_id)?|({_NUMBER})_?((d[eou]l?)_)?({_OWNER})|(nhs|chi|chart)_?(no|number)"
    r"|med(ical)?_?rec(ord)?_?(no|num|number)|uniquepid|person_source_value|desynpuf_id|seqn"
    r"|person(nummer|nr)|l[oö]pnr|bsn|pesel|codice_fiscale|prontu[aá]rio|historia_cl[ií]nica"
    r"|住院号|病历号|病案号"
)
_LIKELY = re.compile(f"{_PATIENT}|participant|person")
_MAYBE = re.compile(
    rf"{WHO}|(full_?)?name|e_?mail|pid|(case|record|study|redcap)_?(id|uuid|guid)|pseudonym"
    r"|(record|hospital|screening|rand|fall)_?(no|nr|number|nummer)|record|eid|rid|ipp|nhc|dni|cpf"
)
_THING = (
    "(.*_)?(branch|product|item|sku|store|shop|merchant|ward|unit|department|dept|hospital|clinic"
    "|facility|site|cent(er|re)|school|region|district|county|city|state|country|category|type|plan"
    "|tariff|campaign|channel|source|disposition|diagnosis|drug|concept|doctor|physician|provider"
    "|surgeon|nurse|teacher)"
)
_NOT_A_SUBJECT = re.compile(f"{_THING}_?id")
_CATEGORY = re.compile(f"({_THING}|(.*_)?(zip|post(al)?|neighbou?rhood))(_?(id|code|no|name))?")
_FIRST_NAME = re.compile(r"(.*_)?(first|given|fore)_?name")
_CONTACT = re.compile(
    r"(.*_)?((first|last|given|family|sur|fore|full)_?name|e_?mail(_?address)?"
    r"|(tele)?phone_?(no|number))"
)
_OFTEN_A_KIND = re.compile("subject|customer|member|student|employee|donor")
_KINDS = re.compile(
    "(in|out|day)[ _-]?(patient|case)|in|out|ambulatory|ambulant|stationär|emergency|elective"
    "|new|existing|returning|regular|former|current|active|inactive|control|case|healthy|treated"
    "|adult|child|infant|p(a)?ediatric|senior|junior|male|female|living|deceased|other"
    "|private|public|business|corporate|consumer|retail|wholesale|guest|member|staff|student"
    "|basic|standard|premium|gold|silver|bronze|(full|part)[ _-]?time"
    "|math(s|ematics)?|arts?|music|drama|physics|chemistry|biology|(computer |social )?science"
    "|history|geography|economics|english|french|german|spanish|latin|literature|reading|writing"
    "|philosophy|psychology|computing|religion|sports?|pe"
)


class NameRank(IntEnum):
    """What a column's name suggests, from the surest sign of a person to the weakest."""

    CERTAIN = auto()
    LIKELY = auto()
    ID = auto()
    MAYBE = auto()
    OTHER_ID = auto()
    CONTACT = auto()
    FIRST_NAME = auto()


@dataclass(frozen=True)
class Identifier:
    """A column that may name each row's person. `codes` are places among `words`, or -1 for nobody.

    `words` are in lower case, and `lower` marks the cells that were so already.
    """

    name: str
    rank: NameRank
    words: Sequence[str]
    codes: Ints
    lower: NDArray[np.bool_]

    def picked(self, rows: Ints) -> "Identifier":
        return replace(self, codes=self.codes[rows], lower=self.lower[rows])

    def is_ordinary(self, rows: Ints, min_count: int) -> bool:
        """Whether one client's cells are kinds of people, its own number or a placeholder."""
        named, plain = rows[self.codes[rows] >= 0], _plain(self.name)
        if self.rank in (NameRank.CERTAIN, NameRank.OTHER_ID):
            return False
        if not 0 < len(used := np.unique(self.codes[named])) <= HANDFUL:
            return False
        shared = len(named) >= _VERY_MANY * len(used)
        if self.rank is NameRank.FIRST_NAME:
            return shared
        if _CONTACT.fullmatch(plain):
            return shared and len(used) < min_count
        if self.rank is NameRank.ID:
            return shared and len(used) == 1
        words = [self.words[code] for code in used.tolist()]
        common_nouns = self.lower[named].all() and not re.search(r"[0-9@.]", "".join(words))
        if shared and common_nouns and _OFTEN_A_KIND.fullmatch(plain):
            return True
        kinds = sum(bool(_KINDS.fullmatch(word)) for word in words)
        return bool(re.fullmatch(WHO, plain)) and 2 * kinds > len(words)

    def names_enough(self, train: Ints, min_count: int) -> bool:
        """Whether there are as many values as its name calls for, and not just 0 and 1."""
        used, plain = np.unique(self.codes[train]), _plain(self.name)
        used = used[used >= 0]
        marks = len(used) == 2 and {self.words[code] for code in used.tolist()} == {"0", "1"}
        if marks and re.fullmatch(WHO, plain):
            return False
        if self.rank is NameRank.OTHER_ID:
            return len(used) > HANDFUL
        doubtful = self.rank is NameRank.MAYBE and not _CONTACT.fullmatch(plain)
        return len(used) >= (min_count if doubtful else 1)


def rank_of(name: str, category: bool) -> NameRank | None:
    """None if it names nobody. Being a `category` overrules all but the surest names."""
    plain = _plain(name)
    if _PERSON.fullmatch(plain):
        return NameRank.CERTAIN
    signs = {
        NameRank.LIKELY: _LIKELY.fullmatch(plain),
        NameRank.ID: plain == "id",
        NameRank.MAYBE: _MAYBE.fullmatch(plain),
        NameRank.OTHER_ID: None if _NOT_A_SUBJECT.fullmatch(plain) else ID.fullmatch(name),
        NameRank.FIRST_NAME: _FIRST_NAME.fullmatch(plain),
        NameRank.CONTACT: _CONTACT.fullmatch(plain),
    }
    return None if category else next((rank for rank, sign in signs.items() if sign), None)


def is_personal(name: str) -> bool:
    """Whether the name says that the column identifies people, and not other things."""
    plain = _plain(name)
    return plain == "name" or any(own.fullmatch(plain) for own in (_PERSON, _LIKELY, _CONTACT))


@lru_cache(maxsize=1 << 18)
def may_identify(name: str) -> bool:
    """Whether the name is that of an identifier, of people or of anything else."""
    return bool(is_personal(name) or ID.fullmatch(name) or SERIAL.fullmatch(name))


def names_things(name: str) -> bool:
    """Whether the name says that the values are places, goods or the like, and not people."""
    return bool(_CATEGORY.fullmatch(_plain(name)))


def choose_person_column(
    identifiers: Mapping[str, Identifier], train: Ints, rows: Ints, min_count: int
) -> str | None:
    """The likeliest to name the people of one client's `rows`, if any of those has several."""
    ranked = list[tuple[float, int, int, bool, str]]()
    for name, column in identifiers.items():
        if not column.names_enough(train, min_count) or column.is_ordinary(rows, min_count):
            continue
        codes = column.codes[rows]
        distinct = len(np.unique(codes[codes >= 0]))
        unique = bool(distinct == np.count_nonzero(codes >= 0))
        if column.rank >= NameRank.CONTACT:
            # People share names, so the column that tells most of them apart is the truest.
            ranked.append((column.rank, 0, -distinct, unique, name))
        elif not unique or column.rank <= NameRank.LIKELY:
            ranked.append((column.rank, unique, distinct, unique, name))
        elif column.rank <= NameRank.MAYBE:
            # It may only number the rows, so it outranks nothing but a first name.
            ranked.append((NameRank.FIRST_NAME - 0.5, 0, 0, unique, name))
    return min(ranked)[-1] if ranked and not min(ranked)[-2] else None


def number_people(column: Identifier, rows: Ints) -> Ints:
    """For each of `rows`, the first of them that is the same person's."""
    codes = column.codes[rows]
    return np.where(codes >= 0, rows[first_equal(codes)], rows)


def first_equal(keys: NDArray[np.generic]) -> Ints:
    """For each key, the place of the first that equals it."""
    _, first, own = np.unique(keys, return_index=True, return_inverse=True)
    return first[own]


def _plain(name: str) -> str:
    folded = unicodedata.normalize("NFKC", name).casefold()
    seen = "".join(letter for letter in folded if unicodedata.category(letter) != "Cf")
    return re.sub(r"\s+|[.-]", "_", seen.strip().removesuffix("."))
