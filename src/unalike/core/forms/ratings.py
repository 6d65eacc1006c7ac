"""A rating as a row: the place of its item in one table of embeddings, and of its user in another.

Place 0 stands for any item outside the catalogue, and for a user whom the client does not know.
Where a client is one user, the table of users has that place alone.
"""

from typing import NamedTuple

from pydantic import JsonValue

from unalike.core.forms.form import DataForm

ITEM, USER = 0, 1
"""A row's two columns."""


class EmbeddingSizes(NamedTuple):
    """The rows of each, place 0 included."""

    items: int
    users: int


def make_form(items: list[str], users: int) -> DataForm:
    # One text, and not a list: every client of a survey parses it.
    facts: dict[str, JsonValue] = {"items": "\n".join(items), "users": users}
    # A platform's new user may take another's place in the table.
    return DataForm(kind="ratings", facts=facts, shifting=users > 0)


def list_items(form: DataForm) -> list[str]:
    """The catalogue, from place 1 on."""
    return str(form.facts["items"]).split("\n")


def count_embeddings(form: DataForm | None) -> EmbeddingSizes | None:
    """None for other data than ratings."""
    if form is None or form.kind != "ratings":
        return None
    items, users = str(form.facts["items"]), int(str(form.facts["users"]))
    return EmbeddingSizes(items.count("\n") + 2, users + 1)
