"""How many cells and how many people have each value of a column."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from unalike.data.table.names import canonical, spellings
from unalike.data.table.table import Ints

_FEW_WORDS = 4096
"""Up to here, counting them is quicker than sorting the cells."""


class ValueCounts:
    """Of cells that are `codes` among `words`, and belong to `people`.

    Words with one `key` spell one value. `cells` and `people` have a count for each of `keys`,
    and `values` has each cell's place among those.
    """

    def __init__(
        self, words: Sequence[str], codes: Ints, people: Ints, key: Callable[[str], str] = canonical
    ) -> None:
        if len(words) <= _FEW_WORDS:
            held = np.bincount(codes, minlength=1) > 0
            used, self._spellings = np.flatnonzero(held), (held.cumsum() - 1)[codes]
        else:
            used, self._spellings = np.unique(codes, return_inverse=True)
        self._words, self._holders = [words[code] for code in used.tolist()], people
        places: dict[str, int] = {}
        found = [places.setdefault(key(word), len(places)) for word in self._words]
        self.keys, self._spelled = list(places), np.array(found, np.int64)
        self.values = self._spelled[self._spellings]
        self.cells, self.people = np.bincount(self.values), count_holders(self.values, people)
        # Most often no value has two spellings.
        alike = len(self.keys) == len(used)
        self._spellers = self.people if alike else count_holders(self._spellings, people)

    def rare_people(self, min_count: int) -> int:
        """How many have any value that fewer than `min_count` people have."""
        return len(np.unique(self._holders[(self.people < min_count)[self.values]]))

    def common(self, min_count: int, each_spelling: bool = False) -> list[str]:
        """The usual spelling of each value that `min_count` people have.

        With `each_spelling`, a person counts once for each way in which their rows spell it.
        """
        holders = self._spellers
        people = np.bincount(self._spelled, holders) if each_spelling else self.people
        tally = Counter[str]()
        for index in np.flatnonzero(people[self._spelled] >= min_count).tolist():
            tally[self._words[index]] += int(holders[index])
        return sorted(spellings(tally).values())

    def counts(self, min_count: int) -> dict[str, int]:
        """The cells of each word that `min_count` people have.

        A rarer spelling counts as the usual one. Where the cells that are left are those of too
        few people, they count as the commonest word, or the total would show them.
        """
        cells, holders = np.bincount(self._spellings), self._spellers
        usual, counts = dict[int, str](), Counter[str]()
        common = np.flatnonzero(self.people[self._spelled] >= min_count)
        for index in common[np.argsort(-holders[common], kind="stable")].tolist():
            word = self._words[index]
            first = usual.setdefault(self._spelled[index], word)
            counts[word if holders[index] >= min_count else first] += int(cells[index])
        if counts and self.rare_people(min_count) < min_count:
            counts[counts.most_common(1)[0][0]] += len(self.values) - counts.total()
        return dict(sorted(counts.items()))


def count_holders(values: Ints, people: Ints) -> Ints:
    """The number of different people with each value."""
    size = int(values.max(initial=0)) + 1
    pairs = np.sort(people * size + values)
    return np.bincount(np.append(pairs[:1], pairs[1:][pairs[1:] > pairs[:-1]]) % size)
