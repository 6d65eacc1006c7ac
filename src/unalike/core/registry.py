"""Methods by name. A method's options are the arguments of the function that makes it."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, TypeVar, get_type_hints

from pydantic import Field, create_model

from unalike.core.method import Method
from unalike.core.section import Section

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]

_Recipe = TypeVar("_Recipe", bound=Callable[..., Method])


@dataclass(frozen=True)
class Entry:
    name: str
    recipe: Callable[..., Method]

    @cached_property
    def options(self) -> type[Section]:
        hints = get_type_hints(self.recipe, include_extras=True)
        fields: dict[str, Any] = {
            name: (hints.get(name, Any), ... if given.default is given.empty else given.default)
            for name, given in inspect.signature(self.recipe).parameters.items()
        }
        return create_model(self.name, __base__=Section, **fields)

    def describe(self) -> dict[str, Any]:
        """The docstring's first line and its "Sends:" and "Keeps:" sentences, and the defaults."""
        text = inspect.getdoc(self.recipe) or ""

        def sentence(label: str) -> str | None:
            found = re.search(label + r": (.*?)\.(\s|$)", " ".join(text.split()))
            return found[1] if found else None

        return {
            "name": self.name,
            "summary": text.partition("\n")[0],
            "sends": sentence("Sends"),
            "keeps": sentence("Keeps"),
            "options": {name: field.default for name, field in self.options.model_fields.items()},
        }


METHODS: dict[str, Entry] = {}


def method(name: str) -> Callable[[_Recipe], _Recipe]:
    """Register a function that returns a Method."""

    def register(recipe: _Recipe) -> _Recipe:
        METHODS[name] = Entry(name, recipe)
        return recipe

    return register
