"""A site as a Flower `ClientApp`. It is made again from its directory for every message."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import Message
from flwr.clientapp import ClientApp

from unalike.core.errors import InputError
from unalike.core.messages import Bytes
from unalike.core.settings import Settings, validated
from unalike.deploy.flower import content
from unalike.deploy.https.audit_log import AuditLog, describe_payload
from unalike.deploy.https.invites import Invite
from unalike.deploy.https.payloads import Body, Payload
from unalike.deploy.outcome import report_outcome
from unalike.deploy.site import joining, rows
from unalike.deploy.site.consent import Consent
from unalike.disclosure.declarations import Scope
from unalike.disclosure.gate import DisclosureGate
from unalike.disclosure.minimums import MIN_PEOPLE
from unalike.engine.executors.selection import repeatable
from unalike.engine.storage.directory import RunDirectory
from unalike.study.progress import Progress

Configure = Callable[[Mapping[str, Any]], Mapping[str, Any]]

_LOG = logging.getLogger("flwr")
# For what a node says before it knows the run, or outside its tasks.
_GATE = DisclosureGate(Scope(MIN_PEOPLE, flower=True))


class _Node(Settings):
    """The keys of a node's own config that concern us. `code` has paths, with commas between."""

    name: str
    data: str
    out: str
    yes: bool = False
    policy: str | None = None
    share_scores: bool = False
    model: str | None = None
    code: str = ""


def client_app(configure: Configure = dict) -> Any:
    """An app that takes part as the site that its node's config describes.

    `configure` turns that config into the site's keys, where it does not have them itself.
    """
    app = ClientApp()
    app.query()(partial(_reply, configure))
    return app


def _reply(configure: Configure, message: Any, context: Any) -> Any:
    try:
        given = {key.replace("-", "_"): own for key, own in configure(context.node_config).items()}
        ours = {key: own for key, own in given.items() if key in _Node.model_fields}
        with repeatable():
            head, body = _answer(validated(_Node, ours, "node-config: "), message.content)
    except Exception as error:
        # Flower would send the error's text to the server, and that may quote the site's rows.
        _LOG.error("unalike: %s", error, exc_info=not isinstance(error, InputError))
        head, body = _GATE.release({"kind": "declined"}, {"declined": True}), b""
    return Message(content.pack(head, body), reply_to=message)


def _answer(node: _Node, received: Any) -> tuple[dict[str, Any], Bytes]:
    task, body, offer = content.unpack(received)
    if task.get("kind") == content.WHO:
        return _GATE.release(task, {"name": node.name}), b""
    invite, code = Invite(node.name, "", None, "", offer), [*filter(None, node.code.split(","))]
    consent = joining.draft_consent(
        invite, node.data, node.policy, node.share_scores, node.model, code
    )
    consent = replace(consent, flower=True)
    # A node outlives a run, so each has a directory of its own.
    directory = RunDirectory(Path(node.out) / consent.offer.run)
    if not node.yes or not joining.has_joined(directory, consent):
        _begin(directory, consent, node.yes)
    with directory.locked():
        if task.get("kind") != content.FINISHED:
            return _answer_and_log(directory, consent, task, body)
        if directory.results.exists():
            directory.tidy()
            report_outcome(directory)
    return _GATE.release(task, {}), b""


def _begin(directory: RunDirectory, consent: Consent, agreed: bool) -> None:
    shown = joining.preview(consent, rows.read_dataset(consent.experiment, consent.name))
    words = "".join(f"\n- {line}" for line in shown["leaves"])
    if not agreed:
        raise InputError(
            f"Only the name was sent. With yes=true in the node's config, so is:{words}"
        )
    _LOG.info("unalike: this site's run is in %s. It sends:%s", directory.path, words)
    with directory.locked():
        directory.check_free(False)
        joining.write_consent(directory, consent)


def _answer_and_log(
    directory: RunDirectory, consent: Consent, task: dict[str, Any], body: bytes
) -> tuple[dict[str, Any], Bytes]:
    log, key = AuditLog.open(directory.path / "log.jsonl"), str(task.pop("id", ""))[:32]

    def note(event: str, head: dict[str, Any], body: Body) -> None:
        facts = describe_payload(Payload.of(head, body).header, head)
        log.add(event, site=consent.name, task=key, **facts)

    message = Body.of([body], directory.path / "spool")
    note("task-received", task, message)
    head, reply = joining.open_site(directory, consent, None, Progress(False)).answer(task, message)
    note("reply-sent", head, reply)
    log.sync()
    return head, reply.read()
