"""`data.reference`: the level of a column that a regression sets the others against."""

from collections.abc import Mapping
from dataclasses import replace

from unalike.core.errors import InputError, quoted, suggestion
from unalike.core.task import InputColumn, Task
from unalike.data.table.names import canonical, heading, label_key, polarity

_PAIRS = (("N", "Y"), ("no", "yes"), ("false", "true"), ("F", "T"), ("0", "1"))


def with_references(task: Task, references: Mapping[str, str]) -> Task:
    """Raises InputError for a column or a level that the encoding lacks. An array has none."""
    columns, target = {heading(own.name): own for own in task.columns}, task.target
    for name, level in references.items() if columns else ():
        if heading(name) in columns:
            columns[heading(name)] = _refer(columns[heading(name)], level)
        elif heading(name) != heading(target.name):
            hint = suggestion(name, [own.name for own in task.columns])
            raise InputError(f"data.reference: {quoted(name)} is not among the inputs. {hint}")
        elif len(target.levels) > 2:
            target = _refer(target, level)
        else:
            raise InputError(
                f"data.reference: the target {quoted(name)} has one only with three classes or "
                "more. Remove it. Of two classes, data.positive names the one that is predicted."
            )
    return replace(task, columns=tuple(columns.values()), target=target)


def _refer(column: InputColumn, level: str) -> InputColumn:
    name = quoted(column.name)
    if column.binary and (side := polarity(level)) is not None:
        return column._replace(levels=_name_answers(level, side), reference=side)
    if not column.levels:
        remedy = "Give its yes or its no" if column.binary else "List it in data.categories"
        kind = "yes and no" if column.binary else "numbers"
        raise InputError(f"data.reference: {name} is read as {kind}. {remedy}, or remove it.")
    key = label_key(column.levels)
    known = [key(own) for own in column.levels]
    if key(level) not in known:
        raise InputError(
            f"data.reference: {name} has no level {quoted(level)} that enough people and clients "
            f"share. {suggestion(level, column.levels)}"
        )
    return column._replace(reference=known.index(key(level)))


def _name_answers(level: str, side: int) -> tuple[str, ...]:
    """No and yes, spelt as `level` is. The encoding does not keep a file's own spelling."""
    pair = next((own for own in _PAIRS if canonical(own[side]) == canonical(level)), _PAIRS[1])
    spell = str.upper if level.isupper() else str.title if level.istitle() else str.lower
    return tuple(map(spell, pair))
