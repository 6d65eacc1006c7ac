from unalike.core.averaging import Averaging
from unalike.core.method import Method
from unalike.core.parts import HEAD
from unalike.core.registry import method


@method("fedper")
def fedper() -> Method:
    """Shared body and personal head, trained together (Arivazhagan et al., 2019).

    Sends: the body's update. Keeps: the head.
    """
    return Averaging(personal=HEAD)
