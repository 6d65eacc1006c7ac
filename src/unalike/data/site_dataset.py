"""One real site's data, prepared in two steps: it answers questions, and then gets an encoding."""

from collections.abc import Iterable

import numpy as np
import torch

from unalike.core.errors import InputError, quoted
from unalike.core.messages import Message
from unalike.data.agreement.blinding import Blinder
from unalike.data.agreement.client import (
    SchemaClient,
    describe_scales,
    make_schema_clients,
    refuse_too_few,
)
from unalike.data.agreement.questions import FEW_NUMBERS, channels, unpack
from unalike.data.agreement.server import agree
from unalike.data.config.settings import DataSettings
from unalike.data.encoding.declared import declared
from unalike.data.encoding.encoding import Category, Encoding, TableInputs
from unalike.data.io.image_folders import ImageFolder
from unalike.data.prepare import read_dataset
from unalike.data.prepared import PreparedData, encode_dataset, refuse_other_form
from unalike.data.splitting.assignment import SplitDataset
from unalike.data.survey import LocalSurvey
from unalike.data.table.parsing import NUMBER, WORD
from unalike.data.table.table import Headings
from unalike.disclosure.declarations import QUESTIONS

_ABOUT_INPUTS = ("variety", "blind", "values", "coverage")
_ANEW = "After any change to a file, have the coordinator stopped and resumed, and join again."
_REFUSAL = "Check that the coordinator runs the experiment that this site agreed to."


def read_site(
    settings: DataSettings, seed: int, name: str, given: object, dtype: torch.dtype = torch.float32
) -> "SiteDataset":
    """A path or data from Python, read and split as the one client `name`."""
    settings = settings.model_copy(update=dict.fromkeys(("source", "partition", "public")))
    notices: list[str] = []
    dataset = read_dataset(given, settings, seed, notices, name)
    client = make_schema_clients(dataset)[name]
    if settings.schema:
        refuse_other_form(dataset, declared(settings))
    elif client.visible.too_few and (person := dataset.people.columns.get(name)):
        notices.append(
            f"This site has no say in the encoding: counted by {quoted(person)}, its training "
            "rows have fewer than data.min_count people."
        )
    return SiteDataset(dataset, client, dtype, notices)


class SiteDataset:
    """`target` and `pictures` are what `agree` needs to know of such data. `counts` has the rows of
    each split, and `people` the people. No figure that leaves rests on fewer than `min_count`.
    """

    def __init__(
        self, dataset: SplitDataset, client: SchemaClient, dtype: torch.dtype, notices: list[str]
    ) -> None:
        self._dataset, self._client, self._dtype, self._notices = dataset, client, dtype, notices
        self._settings, self.min_count = dataset.settings, dataset.min_count
        self.target, self.pictures = dataset.target, isinstance(dataset.source.x, ImageFolder)
        splits = np.split(dataset.layout.order, dataset.layout.bounds[1:, 0])
        self.counts, self.people = [*map(len, splits)], tuple(map(dataset.people.count, splits))

    def answer(self, op: str, message: Message, secret: bytes) -> Message:
        """The reply to a question of the agreement, unless the run has no cause to ask it.

        `secret` is 32 random bytes that only this site knows, the same for every question.
        """
        if op != "adopt" and (op not in QUESTIONS or self._settings.schema):
            raise InputError(f"The question {quoted(op)} is not one that this run asks. {_REFUSAL}")
        try:
            question = unpack(message["question"])
            self._refuse_others(question.get("columns", []), target_too=op in _ABOUT_INPUTS)
            if (op == "target" or question.get("labels")) and self._target_is_a_number(op):
                raise InputError(
                    f"The question asks for the values of {quoted(self.target)}, which is a number "
                    'here. If it is a class, set data.task = "classification".'
                )
            try:
                return self._client.answer(op, message, Blinder(bytes(secret)))
            except InputError as error:
                raise InputError(f"{error} {_ANEW}") from None
        except InputError:
            raise
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"The question {quoted(op)} is malformed. {_REFUSAL}") from error

    def preview(self) -> tuple[Encoding, list[str], dict[str, list[str]]]:
        """What this site alone would lead to, if others shared its common values.

        That is the encoding, the notices, and for each text column the values that may leave.
        """
        if self._settings.schema:
            encoding = declared(self._settings)
            return encoding, self.prepared(encoding).notices, {}
        own = self._client
        refuse_too_few([own], self._dataset)
        survey = LocalSurvey({"": own.answer}, channels)
        encoding, notices, _ = agree(survey, self._settings, self.target, self.pictures, holders=1)
        inputs = encoding.features.columns if isinstance(encoding.features, TableInputs) else []
        texts = {column.name for column in inputs if isinstance(column, Category)}
        cells, rows = own.visible.cells, own.visible.rows
        texts.update(c for c in own.columns if (cells.kinds[cells.index(c), rows] == WORD).any())
        leaving = {name: own.common(name) for name in sorted(texts)}
        if encoding.classes:
            leaving[self.target] = list(own.labels())
        return encoding, [*self.prepared(encoding).notices, *notices], leaving

    def prepared(self, encoding: Encoding) -> PreparedData:
        """This client's rows. It need not have answered any question."""
        if isinstance(encoding.features, TableInputs):
            self._refuse_others((c.name for c in encoding.features.columns), target_too=True)
        refuse_other_form(self._dataset, encoding)
        notices = [*self._notices, *describe_scales([self._client])]
        return encode_dataset(self._dataset, encoding, self._dtype, notices)

    def _refuse_others(self, columns: Iterable[str], target_too: bool) -> None:
        """Refuse columns that are not inputs. One that this site lacks gives nothing away."""
        source, settings = self._dataset.source, self._settings
        keys = {name: key for key, name in (settings.roles | source.roles).items()}
        keys = dict.fromkeys(settings.ignore, "ignore") | keys
        barred = Headings(keys)
        for column in columns:
            own = source.table.headings.find(column) or barred.find(column) or ""
            if (key := keys.get(own)) and (target_too or key != "target"):
                raise InputError(
                    f"{quoted(column)} was asked for as an input, and is in data.{key}. {_REFUSAL}"
                )

    def _target_is_a_number(self, op: str) -> bool:
        """Listing a measured target's values, as classes are listed, would give away every one."""
        if self._settings.task:
            return self._settings.task == "regression"
        cells, rows = self._client.visible.cells, self._client.visible.rows
        index = cells.index(self.target)
        if op == "target" or (cells.kinds[index, rows] < NUMBER).any():
            return False
        values = np.unique(cells.values[index, rows])
        return len(values) > FEW_NUMBERS and bool((values % 1).any())
