"""What may say whose each row is: a table's columns, or the names of image files."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from unalike.data.config.settings import DataSettings
from unalike.data.table.names import find_placeholders, heading
from unalike.data.table.table import Table, factorised
from unalike.disclosure.persons import FRACTION, WHO, Identifier, NameRank, rank_of

_NUMBERED = re.compile(r"([^\W\d_]+?)(?:[ _-]?id)?[ _-]?([0-9]+)")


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
        (words, codes), lower = factorised(text), (given == lowered).to_numpy()
        nobody = given.is_in([*find_placeholders(given.unique())]) | text.str.contains(FRACTION)
        codes = np.where(nobody.to_numpy(), -1, codes)
        found[name] = Identifier(name, rank, words.to_list(), codes, lower)
    return found


def read_file_identifiers(files: Sequence[Path], settings: DataSettings) -> dict[str, Identifier]:
    """The person in names such as `patient12_slice3.png` or `sub-12_T1.png`."""
    found = pl.Series(
        [_person_in(file.stem) for file in files if settings.guarded], dtype=pl.String
    )
    if not (named := (found != "").to_numpy()).any():
        return {}
    (words, codes), name = factorised(found), "file name's person number"
    codes = np.where(named, codes, -1)
    return {name: Identifier(name, NameRank.CERTAIN, words.to_list(), codes, named)}


def _person_in(stem: str) -> str:
    found = _NUMBERED.findall(stem.lower())
    return next((word + number for word, number in found if re.fullmatch(f"sub|{WHO}", word)), "")
