"""A client's tensors by name, and ways to pick some of them."""

import operator
from collections.abc import Callable, Hashable, Set
from dataclasses import dataclass, field

from unalike.core.messages import Tensors


@dataclass(frozen=True, eq=False)
class Layout:
    """The tensors of one architecture, with the values that every client starts from.

    A tied tensor has one name. A model's output layer is called `head`, whatever its author called
    it, so that unlike models can share it. Tensors in neither `parameters` nor `buffers` are
    frozen: no part picks them, so they never train and never travel. `outline` lists the layers.
    """

    model: str
    outline: tuple[str, ...]
    initial: Tensors
    parameters: frozenset[str]
    buffers: frozenset[str]
    head: frozenset[str]
    _picked: dict["Part", tuple[str, ...]] = field(default_factory=dict, repr=False)

    def names(self, part: "Part") -> tuple[str, ...]:
        """The names in `part`, in the module's order."""
        names = self._picked.get(part)
        if names is None:
            chosen = part.pick(self) & (self.parameters | self.buffers)
            names = self._picked[part] = tuple(name for name in self.initial if name in chosen)
        return names

    def take(self, part: "Part") -> Tensors:
        return {name: self.initial[name] for name in self.names(part)}


@dataclass(frozen=True)
class Part:
    """A choice of tensors that means something in any architecture. Combine with |, & and -."""

    rule: Callable[..., Set[str]]
    arguments: tuple[Hashable, ...] = ()

    def pick(self, layout: Layout) -> Set[str]:
        return self.rule(layout, *self.arguments)

    def __or__(self, other: "Part") -> "Part":
        return Part(_combined, (operator.or_, self, other))

    def __and__(self, other: "Part") -> "Part":
        return Part(_combined, (operator.and_, self, other))

    def __sub__(self, other: "Part") -> "Part":
        return Part(_combined, (operator.sub, self, other))


def under(submodule: str) -> Part:
    """Everything inside the named submodule."""
    return Part(_under, (submodule,))


def _under(layout: Layout, submodule: str) -> Set[str]:
    return {name for name in layout.initial if name.startswith(submodule + ".")}


def _combined(
    layout: Layout, join: Callable[[Set[str], Set[str]], Set[str]], left: Part, right: Part
) -> Set[str]:
    return join(left.pick(layout), right.pick(layout))


NOTHING = Part(lambda layout: frozenset())
EVERYTHING = Part(lambda layout: frozenset(layout.initial))
PARAMETERS = Part(lambda layout: layout.parameters)
BUFFERS = Part(lambda layout: layout.buffers)
HEAD = Part(lambda layout: layout.head)
BODY = EVERYTHING - HEAD
