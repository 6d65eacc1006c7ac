"""Which client seems to have its own name for a column, or its own words for the values."""

from collections import Counter
from collections.abc import Sequence

from unalike.data.agreement.questions import ColumnSums, OwnWords
from unalike.data.mapping.proposals import pair_names, rename_lines
from unalike.data.table.names import canonical

_MOST_RENAMED = 20


def guess_renames(columns: list[ColumnSums], clients: Sequence[str], first: str) -> str:
    """The fewer clients take the name of the more; and of equally many, the `first` client's."""
    lines = []

    def rank(column: ColumnSums) -> tuple[int, bool]:
        return len(column.lacking), first in column.lacking

    patchy = {column.name: column for column in columns if column.lacking}
    for client in clients[:_MOST_RENAMED]:
        own = [name for name, column in patchy.items() if client not in column.lacking]
        least = max((rank(patchy[name]) for name in own), default=(0, False))
        wanted = [n for n, c in patchy.items() if client in c.lacking and rank(c) < least]
        own = [name for name in own if any(rank(patchy[n]) < rank(patchy[name]) for n in wanted)]
        pairs = pair_names(own, wanted).items()
        pairs = {a: b for a, b in pairs if patchy[a].all_numbers == patchy[b].all_numbers}.items()
        lines += [rename_lines(client, dict(pairs))] * bool(pairs)
    return ", ".join(lines)


def find_own_words(held: dict[str, list[str]], values: list[str]) -> OwnWords | None:
    """A client that seems to have its own words, such as W where all others have F."""
    known = set(map(canonical, values))
    keys = {c: own for c, words in held.items() if len(own := {*map(canonical, words)} & known) > 1}
    holders = Counter(key for own in keys.values() for key in own)
    usual = {key for key, count in holders.items() if count == len(keys) - 1}
    for client, own in keys.items() if len(keys) > 1 else ():
        alone = {key for key in own if holders[key] == 1}
        if alone and (alone == own or usual - own):
            words = [word for word in held[client] if canonical(word) in alone]
            return client, words, [word for word in values if canonical(word) in usual - own]
    return None
