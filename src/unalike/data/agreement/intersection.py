"""The server's half of finding which text values clients share, without learning any other."""

from collections import Counter
from itertools import islice

from unalike.data.agreement.survey import ColumnSums, ColumnSurvey

_KEYS = 3
"""How many clients hold a key. Only all of them together could test a guess against a token."""


def find_shared(
    survey: ColumnSurvey, columns: list[ColumnSums], holders: int
) -> dict[str, list[list[int]]]:
    """For each client and column, the places of its common values that `holders` clients have."""
    blinded: dict[str, list[list[str]]] = survey.each("blind", columns=[c.name for c in columns])
    tokens = _tokens(survey, {c: own for c, own in blinded.items() if any(own)})
    held = Counter(token for own in tokens.values() for some in own for token in set(some))
    shared = {client: [list[int]() for _ in columns] for client in blinded}
    for client, own in tokens.items():
        for column, some, places in zip(columns, own, shared[client]):
            places += [place for place, token in enumerate(some) if held[token] >= holders]
            column.unshared += len(some) - len(places)
    return shared


def _tokens(
    survey: ColumnSurvey, blinded: dict[str, list[list[str]]]
) -> dict[str, list[list[str]]]:
    """The token of each point. A client that has any holds a key, unless enough others do."""
    if not blinded:
        return {}
    points = [point for own in blinded.values() for some in own for point in some]
    keyed = survey.each("key", dict.fromkeys(islice(blinded, _KEYS)), points=points)
    copies = [iter(copy) for copy in keyed.values()]
    returned = {
        client: [list(islice(copy, sum(map(len, own)))) for copy in copies]
        for client, own in blinded.items()
    }
    tokens = {client: iter(own) for client, own in survey.each("tokens", returned).items()}
    return {c: [list(islice(tokens[c], len(some))) for some in own] for c, own in blinded.items()}
