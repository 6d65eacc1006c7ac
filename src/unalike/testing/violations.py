"""How a clause ends other than by passing, and the words for it."""

import traceback
from pathlib import Path

import torch

from unalike.core.channels import UndeclaredUpload
from unalike.core.errors import InputError, said

_OURS = Path(__file__).parents[1]
_LIBRARIES = (_OURS, Path(torch.__file__).parent)


class Violation(Exception):
    """The method breaks the clause. The message says what was found, and what to do."""


class NotApplicable(Exception):
    """The clause does not bear on this method."""


def explained(error: Exception) -> str:
    """What a run raised, and the last line of the method's own code on the way there."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, UndeclaredUpload):
        return f"A reply was not declared: {error}. Declare it in `uploads`, or do not send it."
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if _is_a_methods(Path(frame.filename))]
    frame = (own or frames)[-1]
    place = f"{Path(frame.filename).name}, line {frame.lineno}, in {frame.name}"
    return f"It raised {said(error).rstrip('.')} ({place})."


def _is_a_methods(file: Path) -> bool:
    return file.is_relative_to(_OURS / "methods") or not any(map(file.is_relative_to, _LIBRARIES))
