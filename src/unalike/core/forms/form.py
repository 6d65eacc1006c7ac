"""What a row's numbers stand for, where they are not a table's values or an image's pixels."""

from pydantic import JsonValue, field_validator

from unalike.core.forms.registry import FORMS, PLAIN, FormSpec
from unalike.core.settings import Settings


class DataForm(Settings):
    """`facts` are what a model or a reader of new rows must know, such as a vocabulary's size.

    They are public, equal at every client, and stored with every model. Rows are `linked` where
    one is scored with the help of others, so that no row's influence has a bound of its own. They
    are `shifting` where one row's presence can change the numbers of others.
    """

    kind: str
    facts: dict[str, JsonValue]
    linked: bool = False
    shifting: bool = False

    @field_validator("kind")
    @classmethod
    def _registered(cls, kind: str) -> str:
        if kind not in FORMS:
            raise ValueError(f"give one of {', '.join(FORMS)}.")
        return kind

    def names(self, fact: str) -> list[str]:
        """A fact that lists names, such as "channels". Empty if the form has no such fact."""
        names = self.facts.get(fact)
        return list(map(str, names)) if isinstance(names, list) else []

    @property
    def order_columns(self) -> list[str]:
        """Where rows are windows: the column of time, and then those that tell series apart."""
        return [str(self.facts["time"]), *self.names("series")] if "time" in self.facts else []

    @property
    def channel_shape(self) -> list[int]:
        """The channels and a mark for each modality, and any steps as a second axis."""
        width = len(self.names("channels") + self.names("modalities"))
        steps = self.facts.get("length")
        return [width, steps] if isinstance(steps, int) else [width]


def spec_of(form: DataForm | None) -> FormSpec:
    return FORMS[form.kind] if form else PLAIN
