"""One site's file before training: each column as it reads, against what the federation expects."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unalike.core.errors import InputError, listed, quoted
from unalike.data.agreement.questions import FEW_NUMBERS
from unalike.data.cells import Cells
from unalike.data.checks.conventions import refuse_misfits
from unalike.data.checks.suspicious import describe_constant, find_constant
from unalike.data.config.settings import DataSettings
from unalike.data.encoding.encoding import Category, Encoding, Number, TableInputs
from unalike.data.encoding.tensors import encode_table, read_numbers
from unalike.data.io.files import find_files
from unalike.data.mapping.proposals import Mismatch, pair_values, propose_renames, recode_line
from unalike.data.mapping.tables import open_table
from unalike.data.prepare import SiteDataset
from unalike.data.table.names import heading
from unalike.data.table.parsing import DATE, NUMBER, WORD, YES_NO, Bytes, Floats
from unalike.data.table.table import Ints
from unalike.disclosure.readiness import Finding, Kind, UsualColumn, compare_columns

_NOT_FOUND = "not found"


@dataclass(frozen=True)
class Expected:
    """The run's `encoding`, once there is one. Until then, the other sites' `usual` columns."""

    encoding: Encoding | None = None
    usual: Mapping[str, UsualColumn] = field(default_factory=dict)


@dataclass
class Review:
    """`columns` and the words of `findings` are for the site's own eyes. `kinds` may leave it.

    `compared` are findings against the usual columns, which the coordinator works out for itself.
    """

    columns: list[dict[str, Any]] = field(default_factory=list)
    findings: dict[str, Finding] = field(default_factory=dict)
    compared: dict[str, Finding] = field(default_factory=dict)
    kinds: dict[str, Kind] = field(default_factory=dict)

    def list_words(self, fails: bool) -> list[str]:
        every = self.findings | self.compared
        return [words for words, own in every.items() if own.fails == fails]

    def attempt(self, step: Callable[[], object], column: str | None = None) -> None:
        try:
            step()
        except InputError as error:
            self.add_error(error, column)

    def add_error(self, error: InputError, column: str | None = None) -> None:
        kind = "cells" if column else "file"
        if isinstance(error, Mismatch):
            kind, column = error.kind, error.column
        self.findings.setdefault(str(error), Finding(kind=kind, column=column, fails=True))


def review_unread(
    error: InputError, given: object, site: str, settings: DataSettings, expected: Expected
) -> Review:
    """Of data that could not be split into rows to train on. It shows as much as can be read."""
    review = Review()
    with suppress(InputError):
        given = find_files(str(given), [])[0] if isinstance(given, str | Path) else given
        table = open_table(given, settings, list(settings.roles.values()), [], client=site)
        cells = Cells(table, table.without(settings.ignore).columns, settings)
        review.columns = list(_show_columns(cells, np.arange(len(table)), settings, expected))
        if isinstance(error, Mismatch) and (expected.usual or expected.encoding):
            # What the run expects tells the renamed columns from the rest.
            spare = [own["name"] for own in review.columns if not own["expected"]]
            lacking = [own["name"] for own in review.columns if own["kind"] == _NOT_FOUND]
            if advice := propose_renames(site, spare, dict.fromkeys([str(error.column), *lacking])):
                found = f"{table.name} has no column {quoted(error.column)}.{advice}"
                error = Mismatch(found, error.kind, error.column)
    review.add_error(error)
    return review


def review_site(site: SiteDataset, expected: Expected) -> Review:
    """Takes the steps that the run would, and goes on after each fault to find the next."""
    dataset, review, encoding = site.dataset, Review(), expected.encoding
    if encoding is None:
        # The other sites may have what this one lacks by itself, such as a second class.
        with suppress(InputError):
            encoding = site.agree_alone().encoding
    if dataset.source.x is None:
        cells, settings = dataset.cells, dataset.settings
        review.columns = list(_show_columns(cells, dataset.layout.order, settings, expected))
        _check_inputs(site, encoding, review)
        _find_suspicious(site, expected, review)
        _compare_with_others(site, expected, review)
    if encoding is not None:
        review.attempt(lambda: site.prepared(encoding))
    return review


def _check_inputs(site: SiteDataset, encoding: Encoding | None, review: Review) -> None:
    dataset = site.dataset
    cells, layout = dataset.cells, dataset.layout

    def check(column: Number | Category) -> None:
        one = TableInputs(missing=[], columns=[column])
        encode_table(one, cells, layout.order, torch.float32)
        refuse_misfits(cells, one, layout.train_by_client, dataset.settings)

    if encoding is not None and isinstance(encoding.features, TableInputs):
        for column in encoding.features.columns:
            review.attempt(partial(check, column), column.name)
        return
    for name in dataset.inputs:
        values = cells.values[cells.index(name), layout.train]
        many = len(np.unique(values[~np.isnan(values)])) > FEW_NUMBERS
        if many and _read_kind(cells, name, layout.train, dataset.settings) == "number":
            number = Number(name=name, mean=0, scale=1, indicator=False)
            review.attempt(partial(read_numbers, number, cells, layout.order), name)


def _find_suspicious(site: SiteDataset, expected: Expected, review: Review) -> None:
    dataset, client = site.dataset, site.client
    cells, train = dataset.cells, dataset.layout.train
    for name in dataset.inputs if not client.visible.too_few else ():
        if dataset.settings.confirms(name):
            continue
        kinds, values = (
            cells.kinds[cells.index(name), train],
            cells.values[cells.index(name), train],
        )
        people = dataset.people.count(train[kinds >= NUMBER])
        if not (kinds >= WORD).any():
            words = f"{quoted(name)} is empty in every training row, and is read as missing."
            review.findings[words] = Finding(kind="empty", column=name, fails=False)
        elif people >= dataset.min_count and (kinds[kinds >= WORD] >= NUMBER).all():
            value = find_constant(values, np.array([0, len(values)]))[0]
            if not np.isnan(value):
                words = describe_constant(name, client.name, value)
                review.findings[words] = Finding(kind="constant", column=name, fails=False)


def _compare_with_others(site: SiteDataset, expected: Expected, review: Review) -> None:
    """By the cells that answer the coordinator's questions, of which none is a rare one."""
    dataset, visible, settings = site.dataset, site.client.visible, site.dataset.settings
    names = [] if visible.too_few else [*site.client.columns, dataset.target]
    for some, kinds, values, answered in visible.blocks(names) if names else ():
        for name, own, numbers, answers in zip(names[some], kinds, values, answered):
            told = (
                answers and not settings.confirms(name) and heading(name) not in visible.categories
            )
            review.kinds[heading(name)] = _judge_kind(own, numbers) if told else "any"
    findings = list(compare_columns(review.kinds, expected.usual))
    spare = [name for name in site.client.columns if heading(name) not in expected.usual]
    for finding in findings:
        name = str(finding.column)
        if finding.kind == "lacks":
            lacking = [name, *(str(own.column) for own in findings if own.kind == "lacks")]
            advice = propose_renames(site.client.name, spare, dict.fromkeys(lacking))
            words = f"Other sites have {quoted(name)}, which is read as missing here.{advice}"
        else:
            words = _describe_other_kind(site, name, review.kinds[name], expected.usual[name].kind)
        review.compared[words] = finding


def _describe_other_kind(site: SiteDataset, name: str, own: Kind, usual: Kind) -> str:
    tally, remedy = site.dataset.cells.tally(name, site.dataset.layout.train), "Convert it"
    if usual in ("yes-no", "1 or 2") and len(tally) == 2:
        codes = ["no", "yes"] if usual == "yes-no" else ["1", "2"]
        pairs = pair_values(sorted(tally, key=tally.__getitem__, reverse=True), codes)
        remedy = f"Check which is which, and set {recode_line(site.client.name, name, pairs)}"
    elif "date" not in (own, usual):
        remedy = "Give it their values with data.recode"
    return (
        f"{quoted(name)} reads as {quoted(own)} here, and as {quoted(usual)} at other sites. "
        f"{remedy}. If it is right, set data.confirm = [{quoted(name)}]."
    )


def _show_columns(
    cells: Cells, rows: Ints, settings: DataSettings, expected: Expected
) -> Iterator[dict[str, Any]]:
    wanted = _describe_expected(settings, expected)
    for name in (name for name in cells.table.columns if cells.index(name) >= 0):
        kind, index = _read_kind(cells, name, rows, settings), cells.index(name)
        yield {
            "name": name,
            "kind": kind,
            "values": _summarise(cells, name, rows, kind),
            "missing": float(np.mean(cells.kinds[index, rows] < WORD)) if len(rows) else 0.0,
            "expected": wanted.pop(heading(name), (name, None))[1],
        }
    for name in cells.table.columns:
        if heading(name) in wanted or settings.schema:
            role = wanted.pop(heading(name), (name, None))[1]
            if cells.index(name) < 0:
                yield {"name": name, "kind": "not an input", "values": "", "expected": role}
    for name, words in wanted.values():
        if heading(name) != heading(settings.client or ""):
            yield {"name": name, "kind": _NOT_FOUND, "values": "", "expected": words}


def _describe_expected(settings: DataSettings, expected: Expected) -> dict[str, tuple[str, str]]:
    found = {
        name: "any kind" if own.kind in ("any", "empty") else f"{own.kind}, as at other sites"
        for name, own in expected.usual.items()
    }
    roles = {name: key for key, name in settings.roles.items()}
    if (encoding := expected.encoding) and isinstance(encoding.features, TableInputs):
        for column in encoding.features.columns:
            found[column.name] = _describe_column(column, declared=bool(settings.schema))
        if encoding.classes and settings.target:
            roles[settings.target] = f"target: {listed(encoding.classes, 4)}"
    return {heading(name): (name, words) for name, words in [*found.items(), *roles.items()]}


def _describe_column(column: Number | Category, declared: bool) -> str:
    if isinstance(column, Category):
        return listed(column.values, 4)
    if column.kind != "number":
        return column.kind
    if declared:
        return f"{column.mean - 2 * column.scale:.5g} to {column.mean + 2 * column.scale:.5g}"
    return f"mean {column.mean:.4g}, spread {column.scale:.4g}"


def _read_kind(cells: Cells, name: str, rows: Ints, settings: DataSettings) -> Kind:
    forced = settings.schema.categories if settings.schema else settings.categories
    if heading(name) in map(heading, forced):
        return "category"
    return _judge_kind(cells.kinds[cells.index(name), rows], cells.values[cells.index(name), rows])


def _judge_kind(kinds: Bytes, values: Floats) -> Kind:
    kinds, values = kinds[kinds >= WORD], values[kinds >= WORD]
    if not len(kinds):
        return "empty"
    distinct = set(np.unique(values)[:3].tolist())
    if distinct == {0, 1} or (kinds == YES_NO).all():
        return "yes-no"
    if 2 * np.sum(kinds >= NUMBER) > len(kinds):
        return "1 or 2" if distinct == {1, 2} else "number"
    return "date" if 2 * np.sum(kinds == DATE) > len(kinds) else "category"


def _summarise(cells: Cells, name: str, rows: Ints, kind: Kind) -> str:
    if kind not in ("number", "date"):
        tally = cells.tally(name, rows)
        return listed(sorted(tally, key=tally.__getitem__, reverse=True), 4)
    values = cells.values[cells.index(name), rows]
    ends = [np.nanmin(values), np.nanmax(values)]
    words = [str(np.datetime64(int(v), "D")) if kind == "date" else f"{v:.6g}" for v in ends]
    return " to ".join(dict.fromkeys(words))
