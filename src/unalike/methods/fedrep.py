from unalike.core.method import Method
from unalike.core.parts import BODY, HEAD
from unalike.core.phase import Phase
from unalike.core.registry import Count, method
from unalike.methods.base.averaging import Averaging


@method("fedrep")
def fedrep(head_epochs: Count = 5) -> Method:
    """Shared body and personal head, trained in turn (Collins et al., 2021).

    Sends: the body's update. Keeps: the head.
    """
    return Averaging(personal=HEAD, phases=[Phase(HEAD, epochs=head_epochs), Phase(BODY)])
