"""The keys that bring one client's file into the federation's names, units and words."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, field_validator

from unalike.core.errors import InputError, quoted
from unalike.core.settings import Cell, Settings, Text, validated
from unalike.data.table.names import canonical, heading

MAPPING_KEYS = ("rename", "scale", "recode")
"""In the order in which they are applied."""
READING_KEYS = ("charset", "columns", "delimiter", "sheet")
"""They are about a whole file, and not about some of its rows."""


def _a_text_encoding(charset: str) -> str:
    try:
        "a".encode(charset or "utf-8")
    except (LookupError, ValueError):
        raise ValueError('name a text encoding, such as "cp1252" or "shift_jis".') from None
    return charset


Charset = Annotated[str, AfterValidator(_a_text_encoding)]


class MappingKeys(Settings):
    """`scale` and `recode` call a column by its name after `rename`."""

    rename: dict[str, Text] | None = None
    scale: dict[str, float] | None = None
    recode: dict[str, dict[str, Cell]] | None = None
    delimiter: str | None = None

    @field_validator("rename", mode="before")
    @classmethod
    def _new_names(cls, given: object) -> object:
        names = _by_column(given, '{ CAD = "disease" }')
        for old, new in names.items():
            if not isinstance(new, str | int) or not str(new).strip():
                raise ValueError(f"give {quoted(old)} a name. {_QUOTE}")
        return names or None

    @field_validator("scale", mode="before")
    @classmethod
    def _factors(cls, given: object) -> object:
        factors = _by_column(given, "{ chol = 38.67 }")
        for name, own in factors.items():
            if type(own) is bool or not isinstance(own, int | float) or not 0 < abs(own) < math.inf:
                raise ValueError(f"give {quoted(name)} a number to multiply by, other than 0.")
        return factors or None

    @field_validator("recode", mode="before")
    @classmethod
    def _new_values(cls, given: object) -> object:
        columns = _by_column(given, '{ sex = { male = "M" } }')
        for name, own in columns.items():
            if not isinstance(own, Mapping) or not own or any(map(_is_nested, own.values())):
                raise ValueError(
                    f'give {quoted(name)} old and new values, as in {{ male = "M" }}. {_QUOTE}'
                )
            columns[name] = {str(old): "" if new is None else new for old, new in own.items()}
        return columns or None

    @field_validator("delimiter")
    @classmethod
    def _one_mark(cls, mark: str | None) -> str | None:
        mark = "\t" if mark in ("tab", "\\t") else mark
        if mark is not None and (len(mark) != 1 or mark.isalnum() or mark in '"\r\n\0'):
            raise ValueError('give the one mark between cells, such as ";", or "tab".')
        return mark

    @property
    def maps(self) -> bool:
        return bool(self.rename or self.scale or self.recode)


class SiteKeys(MappingKeys):
    """`[data.sites.NAME]`: how one client's rows are written, where that is unlike the others'."""

    labels: dict[str, Text] | None = None
    missing: list[Cell] | None = None
    columns: list[Text] | None = None
    sheet: Text | None = None
    charset: Charset | None = None
    decimal: Literal[".", ","] | None = None
    dates: Literal["day-first", "month-first"] | None = None

    @property
    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    def over(self, base: MappingKeys) -> Self:
        """With the rest of `base`'s mapping. A column or value that both name is mapped once."""
        recode = _laid_over(base.recode, self.recode, heading)
        for name, own in (self.recode or {}).items():
            earlier = (v for k, v in (base.recode or {}).items() if heading(k) == heading(name))
            recode[name] = _laid_over(next(earlier, None), own, canonical)
        both = {k: _laid_over(getattr(base, k), getattr(self, k), heading) for k in MAPPING_KEYS}
        return self.model_copy(
            update={k: v or None for k, v in (both | {"recode": recode}).items()}
        )

    def amended(self, given: Mapping[str, Any]) -> "SiteKeys":
        """With further keys. Tables and `missing` are added to, and an empty one is cleared."""
        new = validated(SiteKeys, given, "data.")
        added = {
            "labels": _laid_over(self.labels, new.labels, canonical) or None,
            "missing": list(dict.fromkeys([*(self.missing or ()), *(new.missing or ())])) or None,
        }
        both = new.over(self).model_copy(update=added)
        return self.model_copy(update={k: getattr(both, k) if given[k] else None for k in given})


SITE_KEYS = tuple(sorted(SiteKeys.model_fields))
_QUOTE = 'A name or value with a full stop or a space goes in quotes, as in "1.5" = "low".'


class SiteTables(MappingKeys):
    """The part of `[data]` that maps files: every client's, and in `sites` one client's."""

    sites: dict[str, SiteKeys] | None = None

    @field_validator("sites", mode="before")
    @classmethod
    def _a_table_each(cls, given: object) -> object:
        if given is None:
            return None
        tables = isinstance(given, Mapping) and all(
            isinstance(own, Mapping | SiteKeys) for own in given.values()
        )
        if not isinstance(given, Mapping) or not tables:
            raise ValueError("give each client a table of its own, as in [data.sites.bern].")
        _refuse_twice(map(str, given), canonical)
        return {
            str(name): validated(SiteKeys, own, f"data.sites.{name}.")
            for name, own in given.items()
        } or None

    def site_name(self, client: str) -> str | None:
        """The client as `sites` spells it."""
        return next((own for own in self.sites or () if canonical(own) == canonical(client)), None)

    def site_keys(self, client: str) -> SiteKeys:
        return (self.sites or {}).get(self.site_name(client) or "", SiteKeys())

    def keys_of(self, client: str | None) -> SiteKeys:
        """All that is done to this client's rows."""
        return self.site_keys(client or "").over(self)

    def with_own_keys(self, client: str, given: Mapping[str, Any]) -> Self:
        """With the keys of `[data]` that one client gives for its own file, laid over the run's.

        They may come as `sites.CLIENT` too, which is how messages propose them. An empty `rename`,
        `scale` or `recode` turns the run's off.
        """
        tables = validated(SiteTables, {"sites": given.get("sites")}, "data.")
        if tables.sites and tables.site_name(client) is None:
            raise InputError(
                f"data.sites has {quoted(next(iter(tables.sites)))}, and these rows are those of "
                f"{quoted(client)}. Give that client's keys."
            )
        rest = {key: own for key, own in given.items() if key != "sites"}
        own = self.site_keys(client).amended(tables.site_keys(client).given)
        mapping = {key: rest.pop(key) for key in MAPPING_KEYS if key in rest}
        if self.maps or own.given or mapping:
            own = own.amended(mapping | {key: rest[key] for key in SITE_KEYS if key in rest})
            # They are about the file as it is written, and must not act again after its mapping.
            rest = {key: value for key, value in rest.items() if key not in ("missing", "labels")}
        name, off = self.site_name(client), dict.fromkeys(k for k in mapping if not mapping[k])
        sites = {k: v.model_copy(update=off) for k, v in (self.sites or {}).items() if k != name}
        common = SiteKeys().over(self).amended(mapping).model_dump(include=set(MAPPING_KEYS))
        common["sites"] = {k: v for k, v in (sites | {client: own}).items() if v.given}
        return validated(type(self), self.model_dump() | rest | common, "data.")


def _by_column(given: object, example: str) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise ValueError(f"give a table, such as {example}.")
    _refuse_twice(map(str, given or ()), heading)
    return {str(name): own for name, own in (given or {}).items()}


def _is_nested(value: object) -> bool:
    return isinstance(value, Mapping | list)


def _refuse_twice(names: Iterable[str], key: Callable[[str], str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (first := seen.setdefault(key(name), name)) != name:
            raise ValueError(f"{quoted(first)} and {quoted(name)} are one name. Remove one.")


def _laid_over(
    base: Mapping[str, Any] | None, over: Mapping[str, Any] | None, key: Callable[[str], str]
) -> dict[str, Any]:
    replaced = set(map(key, over or ()))
    return {k: v for k, v in (base or {}).items() if key(k) not in replaced} | dict(over or {})
