"""A user's data once it is read and split: what it can answer, and its rows under an encoding."""

from collections.abc import Collection, Iterator
from copy import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from unalike.core.errors import InputError, listed, quoted
from unalike.data.agreement.client import SchemaClient
from unalike.data.agreement.server import FOR_RARE_VALUES
from unalike.data.agreement.targets import MOST_LEFT_OUT, SMALLER_COUNTS, too_many_left_out
from unalike.data.agreement.visible import SuppressionRules, VisibleCells
from unalike.data.checks.leaks import refuse_leaks
from unalike.data.checks.misfits import refuse_misfits, refuse_unscaled
from unalike.data.config.settings import DataSettings
from unalike.data.encoding.encoding import UNKNOWN, ArrayInputs, Category, Encoding, TableInputs
from unalike.data.encoding.tensors import (
    encode_array,
    encode_table,
    encode_target,
    read_positions,
)
from unalike.data.io.arrays import is_pixels
from unalike.data.io.header import refuse_row_as_header
from unalike.data.io.image_folders import ImageFolder
from unalike.data.new_rows import shaped
from unalike.data.own_values import find_unshared
from unalike.data.rows import Rows
from unalike.data.sources import Source
from unalike.data.splitting.assignment import (
    hold,
    input_columns,
    refuse_partition_by_label,
    undeclared,
)
from unalike.data.splitting.people import count_people, counted_by, is_one_user
from unalike.data.splitting.periods import in_periods, refuse_empty_periods
from unalike.data.splitting.row_order import RowOrder
from unalike.data.table.names import heading, label_key
from unalike.data.table.parsing import NUMBER, WORD
from unalike.data.table.strata import Strata
from unalike.data.table.table import Headings, Ints
from unalike.data.table.value_counts import count_holders
from unalike.disclosure.minimums import MIN_PEOPLE

_FILE_NOTICES = 10
_FAR = 100


class SplitDataset:
    """Every simulated client's rows, or those of one `site`. Both take the same steps.

    `min_count` is the fewest people behind a figure that leaves a client. Under disclosure control
    a notice gives a cell's place and not its text, since notices go into reports.
    """

    def __init__(
        self,
        source: Source,
        settings: DataSettings,
        seed: int,
        notices: list[str],
        site: str | None = None,
    ) -> None:
        self.source, self._settings, self.target = source, settings, source.roles["target"]
        notices += source.table.notices[:_FILE_NOTICES]
        if more := len(source.table.notices[_FILE_NOTICES:]):
            notices.append(f"There are {more:,} more notices of this kind, about other files.")
        if settings.controlled and source.x is None:
            refuse_row_as_header(source.table, self.target)
        self._cells, self._traits, self._layout, self._persons = hold(
            source, settings, seed, notices, site
        )
        self._periods: Ints | None = None
        if settings.periods:
            held = source, self._cells, self._traits, self._layout
            self._layout, self._periods = in_periods(*held, settings, seed)
            if site is None:
                refuse_empty_periods(self._periods[: self._layout.bounds[0, -1]], source, settings)
        self._people, self._simulated = self._persons.numbers, site is None
        self._left_out: Ints | None = None
        self.min_count = settings.min_count if settings.controlled else 1
        if is_one_user(source):
            self.min_count = 1
        self._cells.confirm(self._train)
        self._refuse_leaks()
        notices += self._cells.notices
        self.undeclared = undeclared(source.table, source.roles, settings)
        if self.undeclared:
            notices.append(
                f"Not used, as they are not in data.schema.columns: {listed(self.undeclared)}."
            )

    @property
    def counts(self) -> list[int]:
        """The rows of each split."""
        return (self._layout.bounds[:, -1] - self._layout.bounds[:, 0]).tolist()

    @property
    def people(self) -> list[int]:
        """The people of each split."""
        spans = self._layout.bounds[:, [0, -1]].tolist()
        return [count_people(self._people, self._order[start:end]) for start, end in spans]

    @property
    def _order(self) -> Ints:
        return self._layout.order

    @property
    def _train(self) -> Ints:
        return self._order[: self._layout.bounds[0, -1]]

    @property
    def strata(self) -> Strata:
        return {n: (words, codes[self._order]) for n, (words, codes) in self.source.strata.items()}

    def schema_clients(self) -> dict[str, SchemaClient]:
        return {name: self._schema_client(client) for client, name in enumerate(self._layout.names)}

    def refuse_too_few(self, clients: Collection[SchemaClient]) -> None:
        """Where no client may answer because of an identifier, only its holder can name that."""
        columns = {own.visible.rules.person for own in clients if len(own.visible.rows)}
        named = [column for column in columns if column]
        if named and all(own.visible.too_few for own in clients):
            raise InputError(
                f"No client has {self.min_count} people in its training rows, the fewest that a "
                f"figure may rest on. {counted_by(named, self._settings)} Otherwise add people or "
                f"{SMALLER_COUNTS}."
            )

    def without_rare_labels(self, encoding: Encoding, notices: list[str]) -> "SplitDataset":
        """Without the training rows whose label is no class, and too rare to leave their client."""
        if self.min_count == 1 or self._settings.schema or encoding.classes is None:
            return self
        layout, classes = self._layout, encoding.classes
        target = encoding.target.model_copy(update={"name": self.target})
        places = np.flatnonzero(
            encode_target(target, self._cells, self._train, torch.float32).numpy() < 0
        )
        if not len(places):
            return self
        left_out = np.diff(places.searchsorted(layout.bounds[0]))
        key, strays = label_key(classes), self._order[places]
        words, codes = self._cells.distinct(self.target)
        # A common label would have been a class, had its client had a say.
        for client, own in enumerate(np.split(strays, left_out.cumsum()[:-1])):
            labels = self._schema_client(client).labels() if len(own) else {}
            if common := set(map(key, labels)) - set(map(key, classes)):
                raise self._stray(min(r for r in own if key(words[codes[r]]) in common), classes)
        if self._simulated and len(strays) > MOST_LEFT_OUT * len(self._train):
            raise too_many_left_out(self.target, self._settings)
        notices.append(
            f"Left out training rows whose {quoted(self.target)} is not among the classes, as "
            f"fewer than {self.min_count} people have it at their client (data.min_count): "
            f"{len(strays):,}, the first at {self._cells.table.place(int(strays.min()))}. If it is "
            "another spelling of a class, say so in data.labels."
        )
        kept = copy(self)
        bounds = layout.bounds - places.searchsorted(layout.bounds)
        kept._layout = RowOrder(layout.names, np.delete(layout.order, places), bounds)
        kept._periods = None if self._periods is None else np.delete(self._periods, places)
        kept._left_out = left_out
        return kept

    def check(self, encoding: Encoding) -> None:
        """Refuse an encoding that does not fit, where these rows had no say in it."""
        features, x, table = encoding.features, self.source.x, self.source.table
        if isinstance(features, TableInputs) != (x is None):
            found, wanted = ("a table", "arrays or images")[:: 1 if x is None else -1]
            remedy = "Give data in that form" + ", or mend data.schema" * bool(
                self._settings.schema
            )
            raise InputError(f"{table.name} holds {found}, and the run takes {wanted}. {remedy}.")
        if isinstance(features, TableInputs):
            self._check_columns(features)
        elif isinstance(x, ImageFolder):
            if (
                features.pixel_max != 255
                or len(features.shape) != 3
                or features.shape[0] not in (1, 3)
            ):
                raise InputError(
                    f"{table.name} holds images, and the run does not take them. Give arrays, or "
                    "set data.schema's pixel_max to 255 and its shape to [1 or 3, height, width]."
                )
            undeclared_levels = self._settings.schema and not features.levels
            if undeclared_levels and x.usual_levels(self._train, 1) not in (None, [0, 65535]):
                raise InputError(
                    f"{table.name} has images of more than 8 bits. Give their black and white in "
                    "data.schema.levels, such as [0, 4095]."
                )
        elif x is not None:
            if features.form != self.source.form:
                raise InputError(
                    f"{table.name} is not read as the run's rows are. Give every client the same "
                    f"data.{self._settings.form or 'source'}, and the same files that it names."
                )
            if is_pixels(x) and not features.pixel_max:
                raise InputError(
                    f"{table.name} holds pixels (uint8), and the run takes values as they are. "
                    "Give floating-point values, or set data.schema.pixel_max = 255."
                )
            shaped(x, features, table.name)

    def encoded(self, encoding: Encoding, dtype: torch.dtype, notices: list[str]) -> Rows:
        order, table, layout = self._order, self._cells.table, self._layout
        y, features, x = self._targets(encoding, dtype, notices), encoding.features, self.source.x
        if isinstance(features, TableInputs):
            inputs = encode_table(features, self._cells, order, dtype)
            refuse_misfits(self._cells, features, self._training(), self._settings)
            notices += self._odd_values(_categories(encoding))
            notices += self._far_values(features, inputs[: len(self._train)])
        elif isinstance(x, ImageFolder):
            inputs = encode_array(features, x.pixels(features.shape, features.levels), order, dtype)
            notices += x.changes(features.shape)
        else:
            assert x is not None
            inputs = encode_array(features, x.reshape(len(x), *features.shape), order, dtype)
            if self._settings.schema and features.channels:
                refuse_unscaled(x, features, self._training(), self._settings)
        kept = self.source.positions
        origin = order - table.edges[table.origin_of(order)] if kept is None else kept[order]
        # What a real site's minimum counts go by is not the coordinator's to waive.
        independent = (
            self._settings.group is False and self._simulated and not self._settings.spec.has_users
        )
        rows = Rows(
            *(layout.names, inputs, y, layout.bounds, origin),
            contexts=self.source.contexts,
            periods=self._periods,
            groups=None if self._people is None or independent else self._people[order],
            min_people=max(MIN_PEOPLE, self._settings.min_count),
            min_count=self.min_count,
            left_out=self._left_out,
            in_time_order=self._settings.guarded and self._traits.times is not None,
        )
        if self._settings.schema or not isinstance(features, TableInputs):
            return rows
        columns = table.without(self.source.roles.values()).columns
        return replace(rows, unshared=[*find_unshared(self._cells, columns, features, rows, order)])

    def texts(self, encoding: Encoding) -> Iterator[tuple[list[str], Ints]]:
        """The columns that are used as text, for a fingerprint."""
        names = [self.target] * bool(encoding.classes) + [c.name for c in _categories(encoding)]
        return map(self._cells.distinct, names)

    def _training(self) -> dict[str, Ints]:
        """Each client's training rows."""
        return dict(zip(self._layout.names, np.split(self._train, self._layout.bounds[0, 1:-1])))

    def _refuse_leaks(self) -> None:
        settings, people = self._settings, self._people
        inputs = [c for c in input_columns(self.source, settings) if not settings.confirms(c)]
        # Clients too small to tell by themselves may do so together.
        clients = [*self._training().values(), *[self._train] * (len(self._layout.names) > 1)]
        if people is not None and inputs:
            clients = [rows[np.unique(people[rows], return_index=True)[1]] for rows in clients]
        refuse_leaks(self._cells, self.target, inputs, clients)

    def _schema_client(self, client: int) -> SchemaClient:
        """The encoding is agreed before round one, so its statistics are of the first period."""
        span = slice(*self._layout.bounds[0, client : client + 2])
        labelled = self._order[span]
        rows = labelled if self._periods is None else labelled[self._periods[span] == 0]
        source, settings, table, array = self.source, self._settings, self.source.table, None
        origins = [table.origins[index] for index in np.unique(table.origin_of(rows))]
        held = {name for origin in origins for name in origin.columns if name in table.parts}
        if isinstance(source.x, ImageFolder):
            array = ArrayInputs(
                shape=source.x.usual_shape(rows, settings.image_size),
                pixel_max=255,
                levels=source.x.usual_levels(rows, self.min_count),
            )
        elif source.x is not None:
            pixel_max = 255 if is_pixels(source.x) else None
            array = ArrayInputs(
                shape=list(source.x.shape[1:]), pixel_max=pixel_max, form=source.form
            )
        rules = SuppressionRules(
            self.target,
            self.min_count if settings.controlled else settings.min_count,
            settings.controlled,
            frozenset(map(heading, settings.categories)),
            self._persons.columns.get(self._layout.names[client]),
            self._persons.ordinary.get(self._layout.names[client], frozenset()),
        )
        inputs = None if isinstance(source.x, ImageFolder) else source.x
        channels = array.channels if array else []
        visible = VisibleCells(self._cells, rows, self._people, rules, inputs, channels)
        whole = visible if rows is labelled else replace(visible, rows=labelled)
        columns, name = list(held - set(source.roles.values())), self._layout.names[client]
        return SchemaClient(visible, whole, columns, array, name, settings.doubts)

    def _check_columns(self, features: TableInputs) -> None:
        why = "data.schema.columns has it" if self._settings.schema else "the run trains with it"
        required = [column.name for column in features.columns if not column.optional]
        for name in required:
            self.source.table.require(name, why)
        for origin in self.source.table.origins:
            own = Headings(origin.columns)
            if lacking := [name for name in required if not own.find(name)]:
                raise InputError(
                    f"{origin.name} has no column {quoted(lacking[0])} ({why}). Add it, with "
                    "empty cells if its values are not known."
                )

    def _targets(self, encoding: Encoding, dtype: torch.dtype, notices: list[str]) -> Tensor:
        cells, target = self._cells, self.target
        y = encode_target(
            encoding.target.model_copy(update={"name": target}), cells, self._order, dtype
        )
        if encoding.classes is None:
            refuse_partition_by_label(self._settings, target)
        elif len(strays := self._train[y.numpy()[: len(self._train)] < 0]):
            raise self._stray(int(strays.min()), encoding.classes)
        elif len(unseen := self._order[y.numpy() < 0]):
            has = "is no class" if self._settings.controlled else "no training row has"
            notices.append(
                f"Held-out rows with a label that {has} count as wrong: "
                f"{len(unseen):,}, {self._examples(target, unseen, 8)}."
            )
        return y

    def _stray(self, row: int, classes: list[str]) -> InputError:
        add = ", add it to data.schema.classes" * bool(self._settings.schema)
        return InputError(
            f"{self._cells.describe(self.target, int(row))}, which is not among the classes "
            f"{listed(classes)}. Mend it{add}, or name its class in data.labels."
        )

    def _examples(self, column: str, rows: Ints, most: int) -> str:
        if self._settings.controlled:
            return f"the first at {self._cells.table.place(int(rows.min()))}"
        return f"with {listed(self._cells.tally(column, rows), most)}"

    def _odd_values(self, categories: list[Category]) -> Iterator[str]:
        cells, settings = self._cells, self._settings
        if not settings.schema:
            forced = set(map(heading, settings.categories))
            yield from self._stray_words([c for c in categories if heading(c.name) not in forced])
        rows = self._order if settings.schema else self._train
        for column in categories if settings.schema or settings.controlled else ():
            if not len(others := rows[read_positions(column, cells, rows) == UNKNOWN]):
                continue
            name, examples = quoted(column.name), self._examples(column.name, others, 3)
            if settings.schema:
                yield (
                    f"{name} has values that data.schema does not list, read as no category in "
                    f"{len(others):,} rows, {examples}."
                )
            else:
                advice = "If other clients spell them otherwise, spell them alike."
                if self._are_mostly_rare(column.name, others):
                    advice = f"Most are that rare at their client. To keep them, {FOR_RARE_VALUES}."
                yield (
                    f"{name} has values that stay at their client, as no two clients have them for "
                    f"data.min_count people each. They are read as no category in {len(others):,} "
                    f"training rows, {examples}. {advice}"
                )

    def _are_mostly_rare(self, column: str, rows: Ints) -> bool:
        """Whether most of these training rows have a value that few at their client have."""
        words, codes = self._cells.distinct(column)
        client = np.zeros(len(codes), np.int64)
        sizes = np.diff(self._layout.bounds[0])
        client[self._train] = np.repeat(np.arange(len(sizes)), sizes)
        values = np.unique(client[rows] * len(words) + codes[rows], return_inverse=True)[1]
        people = rows if self._people is None else self._people[rows]
        rare = count_holders(values, people)[values] < self.min_count
        return bool(2 * rare.sum() > len(rows))

    def _far_values(self, features: TableInputs, x: Tensor) -> Iterator[str]:
        """Rare values have no say in a column's spread, so nothing bounds their inputs."""
        if self.min_count == 1 or self._settings.schema or not len(x):
            return
        largest = torch.maximum(x.amax(0), -x.amin(0)).tolist()
        for column, at in features.placed:
            if largest[at.start] > max(_FAR, len(x) ** 0.5):
                place = self._cells.table.place(int(self._train[x[:, at.start].abs().argmax()]))
                yield (
                    f"{place}: {quoted(column.name)} is over {_FAR} spreads from its mean, which "
                    "can upset training. If the value is not real, list it in data.missing."
                )

    def _stray_words(self, categories: list[Category]) -> Iterator[str]:
        cells, rows = self._cells, self._order
        for name in (column.name for column in categories):
            kinds = cells.kinds[cells.index(name), rows]
            words = rows[(kinds >= WORD) & (kinds < NUMBER)]
            if 0 < len(words) < np.count_nonzero(kinds >= NUMBER):
                cell = cells.describe(name, row := int(words.min()))
                if self._settings.controlled:
                    cell = f"{cells.table.place(row)}: {quoted(name)} is not a number"
                yield (
                    f"{cell}, so the column is read as categories. "
                    "If it is a number, mend such cells or list them in data.missing."
                )


def _categories(encoding: Encoding) -> list[Category]:
    columns = encoding.features.columns if isinstance(encoding.features, TableInputs) else []
    return [column for column in columns if isinstance(column, Category)]
