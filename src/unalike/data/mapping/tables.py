"""Reading a table under its client's keys. All rows for training and for predictions pass here."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from unalike.core.errors import InputError, listed, quoted, suggestion
from unalike.data.config.mapping import MAPPING_KEYS, READING_KEYS, MappingKeys, SiteKeys
from unalike.data.config.settings import DataSettings
from unalike.data.io.files import read_table
from unalike.data.io.frames import from_frame, is_frame
from unalike.data.mapping.sheet import Sheet, is_shift, recode_words
from unalike.data.table.names import canonical, heading
from unalike.data.table.table import Ints, Table

NO_TABLE = "This model was trained on a table. Give a file of one, or a data frame."
_Entry = tuple[str | None, str, str]
"""The table under `data.sites`, or None for `[data]` itself; the key; and a column's name."""


class UnknownClient(InputError):
    """`data.sites` has a table for this `client`, and the data has none of its rows."""

    def __init__(self, message: str, client: str = "") -> None:
        super().__init__(message)
        self.client = client


def open_table(
    given: object,
    settings: DataSettings,
    wanted: Sequence[str],
    notices: list[str],
    refusal: str = NO_TABLE,
    client: str | None = None,
) -> Table:
    """A file or a frame of rows to predict, mapped as the `client`'s. All else gets the `refusal`.

    New rows may lack any column or value that the mapping names.
    """
    mapper = Mapper(settings)
    if isinstance(given, Path):
        table = mapper.read(given, wanted, client)
    elif is_frame(given):
        table = from_frame(given, "the frame")
    else:
        raise InputError(refusal)
    mapper.refuse_mapped(table, client)
    table = mapper.apply(table, client)
    table = table.with_notices(*mapper.note_unmapped(client))
    notices += table.notices
    return table


class Mapper:
    """Maps one table after another, and then says which parts of the mapping matched nothing.

    `unconverted` has each table that `scale` or `recode` changed, as it was before those.
    """

    def __init__(self, settings: DataSettings) -> None:
        self.settings, self._sites = settings, settings.sites or {}
        self._names = {canonical(name): name for name in self._sites}
        self._matched: dict[_Entry, set[str]] = {}
        self._columns: dict[str | None, dict[str, None]] = {}
        self._clients: dict[str, None] = {}
        self._files: set[str] = set()
        self._owners: set[str | None] = set()
        self.unconverted: list[Table | None] = []

    def read(self, path: Path, wanted: Sequence[str], client: str | None) -> Table:
        """The file's table as it is written. `client` is whose file it is, if that is known."""
        settings, name = self.settings, self._names.get(canonical(client or ""))
        own = self._sites.get(name or "", SiteKeys())
        self._files.add(name or "")
        if form := {key: value for key, value in own.given.items() if key in READING_KEYS}:
            settings = settings.model_copy(update=form)
        headings = set(map(heading, wanted))
        renames = {**(settings.rename or {}), **(own.rename or {})}
        written = [old for old, new in renames.items() if heading(new) in headings]
        return read_table(path, settings, [*wanted, *written])

    def apply(self, table: Table, client: str | None, real: bool = False) -> Table:
        """Each row under its own client's keys: those of the client column, or else `client`'s.

        A `real` site uses no other client's rows, and leaves their values as they are.
        """
        self.unconverted.append(None)
        if not (self.settings.maps or self._sites):
            return table
        groups = dict(self._group_rows(table, client))
        plans = {name: self._plan(name) for name in groups}
        if real and None in plans and self.settings.site_name(client or ""):
            recode = self._find_client_recode(self.settings)
            names = {str(self.settings.client): recode} if recode else None
            plans[None] = SiteKeys(rename=self.settings.rename, recode=names)
        self._owners.update(groups)
        if not any(plan.given.keys() - set(READING_KEYS) for plan in plans.values()):
            return table
        sheet = Sheet(table, self.settings)
        for name, plan in plans.items():
            self._note_columns(name, table.columns)
            for old in sheet.rename(groups[name], plan.rename or {}):
                self._note(name, "rename", old)
        sheet.commit()
        # A number that is rewritten no longer shows its file's decimal mark to the other columns.
        rewrites = any(plan.scale or plan.recode or plan.missing for plan in plans.values())
        for name, plan in plans.items():
            self._note_columns(name, sheet.columns)
            sheet.settle_forms(groups[name], plan.decimal, plan.dates, rewrites)
        sheet.commit()
        for name, plan in plans.items():
            sheet.blank(groups[name], plan.missing or [])
        sheet.commit()
        if any(plan.scale or plan.recode for plan in plans.values()):
            self.unconverted[-1] = sheet.to_table()
        for name, plan in plans.items():
            for column, factor in (plan.scale or {}).items():
                if sheet.scale(groups[name], column, factor):
                    self._note(name, "scale", column)
        sheet.commit()
        for name, plan in plans.items():
            for column, values in (plan.recode or {}).items():
                if (found := sheet.recode(groups[name], column, values)) is not None:
                    self._note(name, "recode", column, found)
        sheet.commit()
        for name, plan in plans.items():
            if plan.labels and self.settings.target:
                sheet.recode(groups[name], self.settings.target, plan.labels, "labels")
        sheet.commit()
        return sheet.to_table()

    def join_unconverted(self, tables: Sequence[Table]) -> Table | None:
        """The columns that were converted in any of `tables`, as all of those had them before."""
        if all(own is None for own in self.unconverted):
            return None
        pairs = zip(self.unconverted, tables, strict=True)
        whole = Table.joined([table if own is None else own for own, table in pairs])
        return whole.only(whole.find_all(n for _, key, n in self._matched if key != "rename"))

    def review(self, tables: list[Table], site: str | None) -> list[Table]:
        """Refuse what matched nothing. A real `site` answers only for its own table of keys."""
        notices = []
        own = [name for name in self._sites if site is None or canonical(name) == canonical(site)]
        for name in [None, *own] if site is None else own:
            place = "data" if name is None else f"data.sites.{name}"
            keys = self.settings if name is None else self._sites[name]
            if name is not None and site is None:
                self._check_site(name, place)
            for key in MAPPING_KEYS if name in self._columns else ():
                for column, values in (getattr(keys, key) or {}).items():
                    found = self._matched.get((name, key, heading(column)))
                    if found is None:
                        raise self._lacking(name, f"{place}.{key}", column)
                    if key == "recode" and (unused := [v for v in values if v not in found]):
                        never = f"{place}.recode has {listed(unused)}, which {quoted(column)} never"
                        if not found:
                            raise InputError(f"{never} is. Write its values as the file has them.")
                        notices.append(f"{never} is.")
        return [tables[0].with_notices(*notices), *tables[1:]]

    def note_unmapped(self, client: str | None) -> list[str]:
        """New rows under another name may be another client's, or this one's spelled otherwise."""
        name = self.settings.site_name(client or "")
        if name is None or name in self._owners or not self._sites[name].maps:
            return []
        return [
            f"No row's {quoted(self.settings.client)} is {quoted(name)}, so that client's own "
            "mapping is not applied. If the rows are from its export, remove that column."
        ]

    def refuse_mapped(self, table: Table, client: str | None) -> None:
        """New rows under the federation's names may have its units and codes too."""
        if not (self.settings.maps or self._sites):
            return
        for name, _ in self._group_rows(table, client):
            plan, find = self._plan(name), table.headings.find
            renames = (plan.rename or {}).items()
            done = [(old, new) for old, new in renames if find(new) and not find(old)]
            shifted = [column for column, own in (plan.recode or {}).items() if is_shift(own)]
            converts = table.find_all([*(plan.scale or ()), *shifted])
            if done and converts and not any(find(old) for old, _ in renames):
                raise InputError(
                    f"{table.name} has {quoted(done[0][1])}, where this client's files have "
                    f"{quoted(done[0][0])}, so it may be converted already. If it is, pass --set "
                    "'data.scale={}' --set 'data.recode={}'. If only its names are, pass --set "
                    "'data.rename={}'."
                )

    def _plan(self, name: str | None) -> SiteKeys:
        plan = self._sites.get(name or "", SiteKeys()).over(self.settings)
        scaled = heading(self.settings.client or "") in map(heading, plan.scale or ())
        if name and (
            scaled or self._find_client_recode(plan) != self._find_client_recode(self.settings)
        ):
            raise InputError(
                f"data.sites.{name} changes {quoted(self.settings.client)}, which says whose each "
                "row is. Recode that for all clients, in data.recode."
            )
        return plan

    def _group_rows(self, table: Table, client: str | None) -> Iterator[tuple[str | None, Ints]]:
        """The rows of each table under `data.sites`, and as None those of all other clients."""
        whose = self._names.get(canonical(client or ""))
        if (column := self._find_client_column(table)) is None or not self._sites:
            self._clients |= dict.fromkeys(filter(None, [client]))
            yield whose, np.arange(len(table))
            return
        words, codes = table.distinct(column)
        values = self._find_client_recode(self.settings)
        words = recode_words(words, values, f"data.recode of {quoted(column)}")[0]
        self._clients |= dict.fromkeys(filter(None, words))
        names = [self._names.get(canonical(word)) if word else whose for word in words]
        places = {name: at for at, name in enumerate(dict.fromkeys(names))}
        owner = np.array([places[name] for name in names], np.int64)[codes]
        order = np.argsort(owner, kind="stable")
        yield from zip(places, np.split(order, np.bincount(owner).cumsum()[:-1]))
        if not places:
            yield whose, order

    def _find_client_recode(self, keys: MappingKeys) -> dict[str, str]:
        recodes = {heading(name): own for name, own in (keys.recode or {}).items()}
        return recodes.get(heading(self.settings.client or ""), {})

    def _find_client_column(self, table: Table) -> str | None:
        if not self._sites or (column := self.settings.client) is None:
            return None
        every = [self.settings.rename, *(own.rename for own in self._sites.values())]
        renames = [pair for own in every for pair in (own or {}).items()]
        written = [old for old, new in renames if heading(new) == heading(column)]
        return next(iter(table.find_all([column, *written])), None)

    def _note(self, name: str | None, key: str, column: str, values: Sequence[str] = ()) -> None:
        for owner in {name, None}:
            self._matched.setdefault((owner, key, heading(column)), set()).update(values)

    def _note_columns(self, name: str | None, columns: Sequence[str]) -> None:
        for owner in {name, None}:
            self._columns.setdefault(owner, {}).update(dict.fromkeys(columns))

    def _check_site(self, name: str, place: str) -> None:
        if name not in self._owners:
            hint = suggestion(name, self._clients) if self._clients else "Set data.client."
            raise UnknownClient(f"[{place}] is for no client of this data. {hint}", name)
        if name not in self._files and (keys := self._sites[name].given.keys() & set(READING_KEYS)):
            raise InputError(
                f"{place}.{min(keys)} is about a whole file, and no file is named after that "
                f"client. Give it a file of its own, or set data.{min(keys)}."
            )

    def _lacking(self, name: str | None, key: str, column: str) -> InputError:
        columns, plan = self._columns[name], self._plan(name)
        renamed = {heading(old): new for old, new in (plan.rename or {}).items()}
        hint = suggestion(column, columns)
        if not key.endswith("rename") and heading(column) in renamed:
            hint = f"It is renamed first, so call it {quoted(renamed[heading(column)])}."
        if name is not None:
            hint += f" Or remove it: at a real site, with --set 'data.{key.split('.')[-1]}={{}}'."
        whose = "no file has" if name is None else f"the rows of {quoted(name)} do not have"
        return InputError(f"{key} names the column {quoted(column)}, which {whose}. {hint}")
