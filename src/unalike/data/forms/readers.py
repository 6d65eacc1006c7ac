"""A form's reader turns files into rows of numbers. All that follows is as for arrays."""

import importlib
from pathlib import Path
from typing import Protocol

import polars as pl

from unalike.core.forms.form import DataForm
from unalike.core.forms.registry import FORMS
from unalike.core.messages import Tensors
from unalike.data.config.settings import DataSettings
from unalike.data.io.arrays import Array
from unalike.data.sources import Source, read_plain


class Reader(Protocol):
    """The module that a form's `FormSpec.reader` names."""

    def read(
        self, given: object, settings: DataSettings, seed: int, notices: list[str], site: str | None
    ) -> Source:
        """With `x` and `form`, from what `read_plain` takes."""

    def declare(self, settings: DataSettings) -> DataForm:
        """The form that `read` gives, from the settings alone, for `data.schema`."""

    def read_new(
        self,
        given: object,
        form: DataForm,
        settings: DataSettings,
        context: Tensors,
        notices: list[str],
    ) -> tuple[Array, list[pl.Series]]:
        """Rows to predict for the client with this context, and the columns that go beside them."""


def load_reader(kind: str) -> Reader:
    return importlib.import_module(f"unalike.data.forms.{FORMS[kind].reader}")


def adapt_settings(settings: DataSettings, form: DataForm | None, folder: Path) -> DataSettings:
    """Settings under which a newcomer's rows get a finished run's form.

    A reader has a function `adapt` if its form comes from the run's rows. It may write to `folder`.
    """
    adapt = form and getattr(load_reader(form.kind), "adapt", None)
    return adapt(settings, form, folder) if adapt else settings


def read(
    given: object, settings: DataSettings, seed: int, notices: list[str], site: str | None = None
) -> Source:
    """The user's data, in whichever form the settings name."""
    if settings.form is None:
        return read_plain(given, settings, notices, site)
    return load_reader(settings.form).read(given, settings, seed, notices, site)
