"""A column of text. A row has its tokens under a pretrained encoder, and then -1 to the end."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from unalike.core.errors import InputError, listed, printable, quoted
from unalike.core.forms.form import DataForm, TextKeys
from unalike.core.forms.pretrained import Pretrained, find_pretrained
from unalike.core.messages import Tensors
from unalike.data.config.settings import FEATURE_SHIFTS
from unalike.data.forms.readers import NewInputs, Reader
from unalike.data.io.arrays import Array
from unalike.data.io.content import read_content, to_utf8
from unalike.data.sources import Source, read_plain
from unalike.data.table.names import heading
from unalike.data.table.table import Origin, Table

_TABBED = re.compile(r".*\.(txt|tsv|tab)(\.gz)?", re.IGNORECASE)
_BLOCK = 4096


class TextReader(Reader):
    @property
    def keys(self) -> TextKeys:
        assert self.settings.text is not None
        return self.settings.text

    def read(self, given: object, seed: int) -> Source:
        if (partition := self.settings.partition) and partition.planted in FEATURE_SHIFTS:
            raise InputError(
                "data.partition shifts the inputs, and tokens have no size. Remove it."
            )
        source = read_plain(given, self.settings, self.notices, self.site)
        table, roles, notices = source.require_table("data.text"), source.roles, self.notices
        column = table.require_everywhere(self.keys.column, "data.text.column")
        if column == roles["target"]:
            raise InputError(
                f"{quoted(column)} is in data.target and data.text.column. Choose one."
            )
        if others := table.without([column, *roles.values()]).columns:
            notices.append(f"Not used, as the model reads only {quoted(column)}: {listed(others)}.")
        encoder = find_pretrained(self.keys.encoder, fetch=self.site is None)
        if self.site is not None:
            notices.append(f"Texts are read by this machine's copy of {quoted(encoder.name, 300)}.")
        return source.with_inputs(self._tokenise(table, column, encoder), _make_form(encoder))

    def declare(self) -> DataForm:
        schema, tokens = self.settings.schema, self.keys.tokens
        if schema and schema.shape != [tokens]:
            raise InputError(f"A row has {tokens} tokens. Set data.schema.shape = [{tokens}].")
        return _make_form(find_pretrained(self.keys.encoder))

    def read_new(self, given: object, form: DataForm, context: Tensors) -> NewInputs:
        if isinstance(given, list | tuple) and all(isinstance(text, str) for text in given):
            given = pl.Series(self.keys.column, given, pl.String).to_frame()
        refusal = "This model was trained on text. Give a file, a frame or a list of texts."
        lines = self._read_lines(given) if isinstance(given, Path) else None
        table = lines or self.open_table(given, [self.keys.column], refusal)
        column = table.require(self.keys.column, "the model was trained with it")
        x = self._tokenise(table, column, find_pretrained(self.keys.encoder))
        return x, table.written_except([column, *self.settings.label_columns])

    def _read_lines(self, path: Path) -> Table | None:
        """A .txt file with no tab and no header has a text on each line, commas and all."""
        if not path.name.lower().removesuffix(".gz").endswith(".txt"):
            return None
        name, column = printable(path.name), self.keys.column
        content = to_utf8(read_content(path), name, self.notices, self.settings.charset)
        # As bytes, since text would also be cut at U+0085 and its like.
        lines = [line.decode() for line in content.rstrip().splitlines()]
        first = [heading(cell.strip(' "')) for cell in re.split("[,;|]", "".join(lines[:1]))]
        start = int(heading(column) in first)
        if b"\t" in content or (start and len(first) > 1):
            return None
        origin = Origin(name, np.arange(start, len(lines)) + 1, "line")
        self.notices.append(f"Each line of {name} is read as one text.")
        return Table.of(origin, [column], [[pl.Series(lines[start:], dtype=pl.String)]])

    def _tokenise(self, table: Table, column: str, encoder: Pretrained) -> Array:
        cells, tokens = table.written(column), self.keys.tokens
        # Between tabs, quotes are mostly part of the text. Two stray ones would swallow whole rows.
        for row in (cells.str.contains("\t") & cells.str.contains("\n")).arg_true():
            if _TABBED.fullmatch(table.origins[int(table.origin_of(np.array(row)))].name):
                raise InputError(
                    f"{table.place(row)}: a quote opens here, and takes in the rows below. Remove "
                    "it; or, if the text does span lines, save the table as CSV."
                )
        texts, tokenizer = cells.to_list(), _load_tokenizer(encoder)
        if tokens > tokenizer.model_max_length:
            raise InputError(
                f"The encoder {quoted(encoder.name, 300)} takes {tokenizer.model_max_length} "
                "tokens at most. Lower data.text.tokens."
            )
        x, cut = np.full((len(texts), tokens), -1, np.float32), []
        for start in range(0, len(texts), _BLOCK):
            block = texts[start : start + _BLOCK]
            found = tokenizer(block, truncation=True, max_length=tokens + 1, verbose=False)
            for row, ids in enumerate(found["input_ids"], start):
                if len(ids) > tokens:
                    cut.append(row)
                    ids = tokenizer(texts[row], truncation=True, max_length=tokens)["input_ids"]
                x[row, : len(ids)] = ids
        empty = [row for row, text in enumerate(texts) if not text]
        for rows, what in ((cut, f"cut to {tokens} tokens (data.text.tokens)"), (empty, "empty")):
            if rows:
                self.notices.append(
                    f"Texts that are {what}: {len(rows):,} of {len(texts):,}, the first at "
                    f"{table.place(rows[0])}."
                )
        return x


def _make_form(encoder: Pretrained) -> DataForm:
    return DataForm(kind="text", facts={"digest": encoder.digest})


@lru_cache(maxsize=4)
def _load_tokenizer(encoder: Pretrained) -> Any:
    from transformers import AutoTokenizer

    with encoder.loading():
        return AutoTokenizer.from_pretrained(
            encoder.folder, local_files_only=True, trust_remote_code=False
        )
