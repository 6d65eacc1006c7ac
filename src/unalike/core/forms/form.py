"""What a row's numbers stand for, where they are not a table's values or an image's pixels."""

from typing import Literal

from pydantic import JsonValue

from unalike.core.settings import Settings

Kind = Literal["text", "ratings", "graph", "modalities", "windows"]


class DataForm(Settings):
    """`facts` are what a model or a reader of new rows must know, such as a vocabulary's size.

    They are public, equal at every client, and stored with every model. Rows are `linked` where
    one is scored with the help of others, so that no row's influence has a bound of its own. They
    are `shifting` where one row's presence can change the numbers of others.
    """

    kind: Kind
    facts: dict[str, JsonValue]
    linked: bool = False
    shifting: bool = False
