"""A table's cells while they are mapped. The result is the text that a clean file would have."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from unalike.core.errors import InputError, listed, quoted
from unalike.data.cells import Cells
from unalike.data.config.settings import DataSettings
from unalike.data.table.names import canonical, heading, is_number
from unalike.data.table.parsing import BLANK, DATE, EITHER, NUMBER, WORD, Floats, parse
from unalike.data.table.table import Headings, Ints, Part, Table, certain, factorised
from unalike.disclosure.persons import ID

_DOUBTFUL = {NUMBER: r"[0-9][.,][0-9]{3}", DATE: r"[0-9][-/][0-9]{1,2}[-/][0-9]"}
_DIGITS, _ROUNDING_ERROR = 12, 1e-14


class Sheet:
    """Of one file or frame. Each step takes the rows of one client, and shows at the `commit`.

    So no step sees what it has written itself, and many clients cost one pass over a column.
    """

    def __init__(self, table: Table, settings: DataSettings) -> None:
        self._table, self._settings = table, settings
        self._cells = {name: table.text(name) for name in table.columns}
        self._headings = table.headings
        self._edits: dict[str, list[tuple[Ints, pl.Series]]] = {}
        self._changed: set[str] = set()
        self._moved: dict[str, str] = {}
        self._places = {name: place for place, name in enumerate(table.columns)}
        self._new_places: dict[str, int] = {}

    @property
    def columns(self) -> list[str]:
        return list(self._cells)

    def rename(self, rows: Ints, names: Mapping[str, str]) -> list[str]:
        """All at once, so that two columns can swap. Returns the old names that it found."""
        found = {old: own for old in names if (own := self._find(old, "rename"))}
        sources: dict[str, list[str]] = {}
        for old, own in found.items():
            new = unicodedata.normalize("NFC", names[old].strip())
            same = self._find(new, "rename") or self._moved.get(heading(new))
            self._moved[heading(new)] = new = same or new
            sources.setdefault(new, []).append(own)
            self._write(own, rows, pl.Series([""]).new_from_index(0, len(rows)))
        for new, own_names in sources.items():
            stays = new in self._cells and new not in found.values()
            if not stays:
                self._new_places.setdefault(new, self._places[own_names[0]])
            self._write(new, rows, self._merge(rows, [*own_names, *[new] * stays], new))
        return list(found)

    def settle_forms(
        self, rows: Ints, decimal: str | None, dates: str | None, numbers_anyway: bool
    ) -> None:
        """Write numbers such as 1.234 and dates such as 1/2/2024 so that they have one reading."""
        kinds = [NUMBER] * bool(decimal or numbers_anyway) + [DATE] * bool(dates)
        settings = self._settings
        textual = settings.schema.categories if settings.schema else settings.categories
        texts = {name: self._cells[name].gather(rows) for name in self._list_measured(textual)}
        doubted: dict[str, dict[int, Ints]] = {}
        for name, text in texts.items():
            for kind in (kind for kind in kinds if text.str.contains(_DOUBTFUL[kind]).any()):
                parsed = parse(text, settings.missing)
                usual = parsed.kinds >= NUMBER if kind == NUMBER else parsed.kinds == DATE
                at = np.flatnonzero((parsed.forms == EITHER) & (parsed.kinds == kind))
                if len(at) and 2 * usual.sum() > (parsed.kinds >= WORD).sum():
                    doubted.setdefault(name, {})[kind] = at
        if not doubted:
            return
        keys = {"decimal": decimal or settings.decimal, "dates": dates or settings.dates}
        table, hints = self._select(rows, texts), [name for name in texts if name not in doubted]
        cells = Cells(table, list(doubted), settings.model_copy(update=keys), hints=hints)
        for name, places in doubted.items():
            for kind, at in places.items():
                values = cells.values[cells.index(name), at]
                self._write(name, rows[at], _as_dates(values) if kind == DATE else _as_text(values))

    def blank(self, rows: Ints, missing: Sequence[str]) -> None:
        for name in self._list_measured() if missing else ():
            text = self._cells[name].gather(rows)
            at = np.flatnonzero(parse(text, missing, dots=False).kinds == BLANK)
            at = at[parse(text.gather(at), [], dots=False).kinds != BLANK]
            self._write(name, rows[at], pl.Series([""]).new_from_index(0, len(at)))

    def scale(self, rows: Ints, column: str, factor: float) -> bool:
        """Whether there is such a column. Words and missing values stay as they are."""
        if (name := self._find(column, "scale")) is None:
            return False
        table = self._select(rows, {name: self._cells[name].gather(rows)})
        cells = Cells(table, [name], self._settings)
        kinds, filled = cells.kinds[0], np.flatnonzero(cells.kinds[0] >= WORD)
        at = np.flatnonzero(kinds >= NUMBER)
        if len(filled) and not len(at):
            raise InputError(
                f"{table.describe(name, int(filled[0]))}, and data.scale multiplies only numbers. "
                "Remove it there, or give the words their values in data.recode."
            )
        with np.errstate(over="ignore"):
            products = cells.values[0, at] * factor
        if len(huge := at[np.isinf(products)]):
            cell = table.describe(name, int(huge[0]))
            raise InputError(f"{cell}, which data.scale makes too large. Lower the factor.")
        self._write(name, rows[at], _as_text(_without_rounding_error(products)))
        return True

    def recode(
        self, rows: Ints, column: str, values: Mapping[str, str], key: str = "recode"
    ) -> list[str] | None:
        """The old values that it found, or None if there is no such column."""
        if (name := self._find(column, key)) is None:
            return None
        text = self._cells[name].gather(rows)
        words, codes = factorised(text)
        place = f"{self._table.name}: data.{key} of {quoted(name)}"
        new, found = recode_words(words.to_list(), values, place)
        self._write(name, rows, pl.Series(new, dtype=pl.String).gather(codes))
        return found

    def commit(self) -> None:
        for name, edits in self._edits.items():
            blank = pl.Series([""]).new_from_index(0, len(self._table))
            pieces = [self._cells.get(name, blank), *(text for _, text in edits)]
            # Each row's place among the old cells and then the new. A later edit wins.
            places, start = np.arange(len(blank)), len(blank)
            for rows, text in edits:
                places[rows], start = np.arange(start, start + len(text)), start + len(text)
            self._cells[name] = pl.concat(pieces, rechunk=True).gather(places)
        if self._moved:
            for name in self._edits.keys() - self._moved.values():
                if not (self._cells[name] != "").any():
                    del self._cells[name]
            order = sorted(self._cells, key=(self._places | self._new_places).__getitem__)
            self._cells = {name: self._cells[name] for name in order}
            self._headings, self._moved = Headings(self._cells), {}
        self._changed |= self._edits.keys()
        self._edits = {}

    def to_table(self) -> Table:
        table = self._table
        parts: dict[str, list[Part]] = {
            name: [cells] if name in self._changed else table.parts[name]
            for name, cells in self._cells.items()
        }
        origins = [replace(table.origins[0], columns=frozenset(parts))]
        return replace(table, parts=parts, origins=origins)

    def _write(self, name: str, rows: Ints, text: pl.Series) -> None:
        self._edits.setdefault(name, []).append((rows, text))

    def _find(self, column: str, key: str) -> str | None:
        if (name := self._headings.find(column)) is None and (
            alike := self._headings.alike(column)
        ):
            raise InputError(
                f"data.{key} names {quoted(column)}, and {self._table.name} has {listed(alike)}. "
                "Spell it as the one that you mean."
            )
        return name

    def _merge(self, rows: Ints, names: list[str], new: str) -> pl.Series:
        """Columns can become one where no row has a value in two of them."""
        merged = self._cells[names[0]].gather(rows)
        for name in names[1:]:
            other = self._cells[name].gather(rows)
            if len(both := ((merged != "") & (other != "")).arg_true()):
                raise InputError(
                    f"{self._table.place(int(rows[both[0]]))} has values in both "
                    f"{quoted(names[0])} and {quoted(name)}, which data.rename would both call "
                    f"{quoted(new)}. Rename one of them to something else."
                )
            merged = merged.zip_with(merged != "", other)
        return merged

    def _list_measured(self, others: Sequence[str] = ()) -> list[str]:
        """The columns whose cells are read as values, and not only as names."""
        settings, roles = self._settings, self._settings.roles
        names = [name for key, name in roles.items() if key in ("client", "split", "group")]
        skipped = set(map(heading, [*names, *settings.ignore, *others]))
        kept = set(map(heading, [*roles.values(), *settings.categories]))
        return [
            name
            for name in self._cells
            if heading(name) not in skipped and (heading(name) in kept or not ID.fullmatch(name))
        ]

    def _select(self, rows: Ints, texts: Mapping[str, pl.Series]) -> Table:
        origin = self._table.origins[0]
        origins = [replace(origin, lines=origin.lines[rows])]
        return Table({name: [text] for name, text in texts.items()}, origins)


def recode_words(
    words: Sequence[str], values: Mapping[str, str], place: str
) -> tuple[list[str], list[str]]:
    """Each word's new text, and the old values that were found. All are recoded at once.

    A word is the old value that is spelled as it is; or else the one that differs only in form.
    """
    by_key: dict[str | float, list[str]] = {}
    for old in values:
        by_key.setdefault(_identify(old), []).append(old)
    results = {_identify(new) for new in values.values()}
    shifts = is_shift(values)
    written = dict(zip(values, certain(pl.Series([*values.values()], dtype=pl.String))))
    recoded, found = [], dict[str, None]()
    for word in words:
        olds = [word] if word in values else by_key.get(_identify(word), [])
        if len({values[old] for old in olds}) > 1:
            raise InputError(
                f"{place} has {listed(olds)}, and a cell is {quoted(word)}, which may be either. "
                "Give that spelling a value too."
            )
        if word and shifts and not olds and _identify(word) in results:
            raise InputError(
                f"{place} turns other values into {quoted(word)}, which some cells are already, as "
                "if they had been recoded before. If so, leave it out, with data.recode = {} for "
                f"new rows. If not, give {quoted(word)} a value too."
            )
        found |= dict.fromkeys(olds)
        recoded.append(written[olds[0]] if olds else word)
    return recoded, list(found)


def is_shift(values: Mapping[str, str]) -> bool:
    """Whether a recoding would change its own results, as one of 1 to 0 and 2 to 1 would."""
    changed = {_identify(old) for old, new in values.items() if _identify(old) != _identify(new)}
    return any(_identify(new) in changed for new in values.values())


def _identify(word: str) -> str | float:
    """1, 1.0 and 1,00 are one value. 01 is a code of its own."""
    key = canonical(word)
    padded = len(key) > 1 and key.startswith("0") and key[1].isdigit()
    return float(key) if is_number(key) and not padded and len(key) <= 15 else key


def _without_rounding_error(products: Floats) -> Floats:
    """0.07 times 100 is 7, as a file in those units would have it, and not 7.000000000000001."""
    rounded = pl.Series(products).round_sig_figs(_DIGITS).to_numpy()
    close = np.abs(rounded - products) <= _ROUNDING_ERROR * np.abs(products)
    return np.where(close, rounded, products) + 0.0


def _as_text(numbers: Floats) -> pl.Series:
    return certain(pl.Series(numbers).fill_nan(None)).str.strip_suffix(".0").fill_null("")


def _as_dates(days: Floats) -> pl.Series:
    moments = pl.Series(np.round(days * 86_400_000)).cast(pl.Int64).cast(pl.Datetime("ms"))
    return moments.dt.to_string("%Y-%m-%d %H:%M:%S%.f").str.strip_suffix(" 00:00:00")
