from unalike.core.method import Method
from unalike.core.parts import HEAD
from unalike.core.registry import method
from unalike.methods.base.averaging import Averaging


@method("fedper")
def fedper() -> Method:
    """Shared body and personal head, trained together (Arivazhagan et al., 2019).

    Sends: the body's update. Keeps: the head.
    """
    return Averaging(personal=HEAD)
