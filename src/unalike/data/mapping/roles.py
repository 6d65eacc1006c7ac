"""A file that lacks the target or another named column, and what it may call that instead."""

from collections import Counter
from collections.abc import Sequence

from unalike.core.errors import InputError, quoted
from unalike.data.config.settings import DataSettings
from unalike.data.mapping.proposals import Mismatch, pair_names, propose_renames, rename_lines
from unalike.data.table.names import MISSING, heading, is_number, polarity
from unalike.data.table.table import Table


def require_roles(
    tables: Sequence[Table], owners: Sequence[str | None], settings: DataSettings, real: bool
) -> None:
    """`owners` has each table's client, where it has one. A `real` site sees no other's table."""
    for key, name in settings.roles.items():
        for table, owner in zip(tables, owners):
            try:
                table.require(name, f"data.{key}")
            except InputError as error:
                others = [own for own in tables if own.headings.find(name)]
                if table.lacks_header or not (others or real):
                    raise
                advice = _propose(table, owner, name, others, settings)
                found = f"{table.name} has no column {quoted(name)} (data.{key})."
                raise Mismatch(found + advice if advice else str(error), "lacks", name) from None


def _propose(
    table: Table, client: str | None, name: str, others: Sequence[Table], settings: DataSettings
) -> str:
    held = Counter(column for other in others for column in other.columns)
    usual = [column for column, count in held.items() if 2 * count > len(others)]
    declared = settings.schema.columns if settings.schema else ()
    wanted = {heading(own): own for own in [name, *settings.roles.values(), *declared, *usual]}
    known = {*wanted, *map(heading, [*held, *settings.ignore, *settings.categories])}
    spare = [column for column in table.columns if heading(column) not in known]
    lacking = [own for own in wanted.values() if not table.headings.find(own)]
    answers = [column for column in spare if _holds_answers(table, column)]
    pairs = pair_names(spare, lacking)
    if name == settings.target and name not in pairs.values() and len(answers) == 1:
        pairs = pair_names([own for own in spare if own != answers[0]], lacking[1:])
        lines = rename_lines(client, {answers[0]: name} | pairs)
        return f" If only the names differ, set {lines}."
    return propose_renames(client, spare, lacking)


def _holds_answers(table: Table, column: str) -> bool:
    """Whether its cells are words for yes and no."""
    words = [word for word in table.text(column).unique().head(20) if word not in MISSING]
    return {*map(polarity, words)} == {0, 1} and not any(map(is_number, words))
