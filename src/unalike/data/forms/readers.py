"""A form's reader turns files into rows of numbers. All that follows is as for arrays."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl

from unalike.core.errors import InputError, quoted
from unalike.core.forms.form import FORMS, DataForm
from unalike.core.messages import Tensors
from unalike.data.config.settings import DataSettings
from unalike.data.io.arrays import Array
from unalike.data.mapping.tables import NO_TABLE, open_table
from unalike.data.sources import Source, read_plain
from unalike.data.splitting.partitions import read_names
from unalike.data.table.names import canonical, heading
from unalike.data.table.table import Ints, Table

NewInputs = tuple[Array, list[pl.Series]]
"""Rows to predict, and the columns that go beside their predictions."""


@dataclass(frozen=True)
class Reader(ABC):
    """Reads every client's data, or one `site`'s, and adds to `notices` what it had to judge."""

    settings: DataSettings
    notices: list[str] = field(default_factory=list)
    site: str | None = None

    @abstractmethod
    def read(self, given: object, seed: int) -> Source:
        """With `x` and `form`, from what `read_plain` takes."""

    @abstractmethod
    def declare(self) -> DataForm:
        """The form that `read` gives, from the settings alone, for `data.schema`."""

    @abstractmethod
    def read_new(self, given: object, form: DataForm, context: Tensors) -> NewInputs:
        """For the client with this context."""

    def adapt(self, form: DataForm, folder: Path) -> DataSettings:
        """Settings under which a newcomer's rows get a run's form. It may write to `folder`."""
        return self.settings

    def open_table(self, given: object, wanted: Sequence[str], refusal: str = NO_TABLE) -> Table:
        """Rows to predict, mapped as the `site`'s."""
        return open_table(given, self.settings, wanted, self.notices, refusal, self.site)

    def holds(self, client: str) -> bool:
        return self.site is None or canonical(client) == canonical(self.site)

    def find_owners(self, source: Source, rows: Ints) -> tuple[list[str], Ints]:
        """The clients, and that of each of these rows."""
        if "client" in source.roles:
            return read_names(source.table, source.roles["client"], rows)
        if source.clients:
            return source.clients, source.table.origin_of(rows)
        return [self.site or source.table.name], np.zeros_like(rows)

    def refuse_taken(self, column: str, key: str, allowed: str = "") -> None:
        """Refuse a column of `key` that is ignored, or has another role than the `allowed` one."""
        ignored = [("ignore", name) for name in self.settings.ignore]
        for role, name in [*self.settings.roles.items(), *ignored]:
            if role != allowed and heading(name) == heading(column):
                raise InputError(f"{quoted(column)} is in data.{role} and {key}. Choose one.")


def load_reader(kind: str) -> type[Reader]:
    return pkgutil.resolve_name(f"unalike.data.forms.{FORMS[kind].reader}")


def adapt_settings(settings: DataSettings, form: DataForm | None, folder: Path) -> DataSettings:
    return load_reader(form.kind)(settings).adapt(form, folder) if form else settings


def read(
    given: object, settings: DataSettings, seed: int, notices: list[str], site: str | None = None
) -> Source:
    """The user's data, in whichever form the settings name."""
    if settings.form is None:
        return read_plain(given, settings, notices, site)
    return load_reader(settings.form)(settings, notices, site).read(given, seed)
