from unalike.methods.base import BODY, HEAD, Averaging, Count, Method, Phase, method


@method("fedrep")
def fedrep(head_epochs: Count = 5) -> Method:
    """Shared body and personal head, trained in turn (Collins et al., 2021).

    Sends: the body's update. Keeps: the head.
    """
    return Averaging(personal=HEAD, phases=[Phase(HEAD, epochs=head_epochs), Phase(BODY)])
