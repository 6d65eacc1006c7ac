"""One real site's data, prepared in two steps: it answers questions, and then gets an encoding."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch

from unalike.core.errors import InputError, quoted
from unalike.core.messages import Message
from unalike.data.agreement.blinding import Blinder
from unalike.data.agreement.exchange import LocalSurvey
from unalike.data.agreement.questions import FEW_NUMBERS, unpack
from unalike.data.agreement.server import agree
from unalike.data.config.settings import DataSettings
from unalike.data.dataset import SplitDataset
from unalike.data.encoding.declared import UNDECLARED, declared
from unalike.data.encoding.encoding import Category, Encoding, TableInputs
from unalike.data.forms.readers import read
from unalike.data.io.image_folders import ImageFolder
from unalike.data.prepared import PreparedData, fingerprint
from unalike.data.table.parsing import NUMBER, WORD
from unalike.data.table.table import Headings
from unalike.disclosure.questions import QUESTIONS

_ABOUT_INPUTS = ("variety", "blind", "values", "coverage")
_ANEW = "After any change to a file, have the coordinator stopped and resumed, and join again."
_REFUSAL = "Check that the coordinator runs the experiment that this site agreed to."


class SiteDataset:
    """`source`, a path or data from Python, read and split as the one client `name`.

    `target` and `pictures` are what `agree` needs to know of such data. `counts` has the rows of
    each split, and `people` the people. No figure that leaves rests on fewer than `min_count`.
    """

    def __init__(
        self,
        settings: DataSettings,
        seed: int,
        name: str,
        source: object,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        settings = settings.model_copy(update=dict.fromkeys(("source", "partition", "public")))
        self._settings, self._dtype, self._notices = settings, dtype, list[str]()
        found = read(source, settings, seed, self._notices, name)
        self._dataset = SplitDataset(found, settings, seed, self._notices, name)
        self._schema_client = self._dataset.schema_clients()[name]
        self.target, self.pictures = self._dataset.target, isinstance(found.x, ImageFolder)
        train, validation, test = self._dataset.people
        self.counts, self.people = self._dataset.counts, (train, validation, test)
        self.min_count = self._dataset.min_count
        if settings.schema:
            self._dataset.check(declared(settings))
        elif self._schema_client.visible.too_few and (
            person := self._schema_client.visible.rules.person
        ):
            self._notices.append(
                f"This site has no say in the encoding: counted by {quoted(person)}, its training "
                "rows have fewer than data.min_count people."
            )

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
                return replace(self._schema_client, blinder=Blinder(bytes(secret))).answer(
                    op, message
                )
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
        own = self._schema_client
        self._dataset.refuse_too_few([own])
        ask = LocalSurvey({"": own}).ask
        encoding, notices = agree(ask, self._settings, self.target, self.pictures, holders=1)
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
        dataset, notices = self._dataset, list(self._notices)
        if isinstance(encoding.features, TableInputs):
            self._refuse_others((c.name for c in encoding.features.columns), target_too=True)
        dataset.check(encoding)
        dataset = dataset.without_rare_labels(encoding, notices)
        rows = dataset.encoded(encoding, self._dtype, notices)
        notices += [
            f"{quoted(column)} may be in other units here: its numbers are about {ratio:.3g} times "
            "the other clients'. If so, convert them."
            for column, ratio in self._schema_client.scales.items()
        ]
        mark = fingerprint(rows, encoding, dataset.texts(encoding))
        aside = dict.fromkeys(dataset.undeclared, UNDECLARED)
        return PreparedData(rows, encoding, mark, notices, aside=aside, strata=dataset.strata)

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
        cells, rows = self._schema_client.visible.cells, self._schema_client.visible.rows
        index = cells.index(self.target)
        if op == "target" or (cells.kinds[index, rows] < NUMBER).any():
            return False
        values = np.unique(cells.values[index, rows])
        return len(values) > FEW_NUMBERS and bool((values % 1).any())
