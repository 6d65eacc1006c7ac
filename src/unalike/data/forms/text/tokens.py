"""From texts to rows: an encoder's tokens, by their numbers, and then -1 to the end."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from unalike.core.errors import InputError, quoted
from unalike.core.forms.pretrained import Pretrained
from unalike.data.io.arrays import Array

_BLOCK = 4096


def tokenised(
    texts: Sequence[str],
    encoder: Pretrained,
    tokens: int,
    place: Callable[[int], str],
    notices: list[str],
) -> Array:
    tokenizer = _tokenizer(encoder)
    if tokens > tokenizer.model_max_length:
        raise InputError(
            f"The encoder {quoted(encoder.name, 300)} takes {tokenizer.model_max_length} tokens at "
            "most. Lower data.text.tokens."
        )
    x, cut = np.full((len(texts), tokens), -1, np.float32), []
    for start in range(0, len(texts), _BLOCK):
        block = list(texts[start : start + _BLOCK])
        found = tokenizer(block, truncation=True, max_length=tokens + 1, verbose=False)
        for row, ids in enumerate(found["input_ids"], start):
            if len(ids) > tokens:
                cut.append(row)
                ids = tokenizer(texts[row], truncation=True, max_length=tokens)["input_ids"]
            x[row, : len(ids)] = ids
    empty = [row for row, text in enumerate(texts) if not text]
    for rows, what in ((cut, f"cut to {tokens} tokens (data.text.tokens)"), (empty, "empty")):
        if rows:
            notices.append(
                f"Texts that are {what}: {len(rows):,} of {len(texts):,}, the first at "
                f"{place(rows[0])}."
            )
    return x


@lru_cache(maxsize=4)
def _tokenizer(encoder: Pretrained) -> Any:
    from transformers import AutoTokenizer

    with encoder.loading():
        return AutoTokenizer.from_pretrained(
            encoder.folder, local_files_only=True, trust_remote_code=False
        )
