from unalike.methods.base import HEAD, Averaging, Method, method


@method("fedper")
def fedper() -> Method:
    """Shared body and personal head, trained together (Arivazhagan et al., 2019).

    Sends: the body's update. Keeps: the head.
    """
    return Averaging(personal=HEAD)
