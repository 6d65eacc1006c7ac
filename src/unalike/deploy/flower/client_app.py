"""A site as a Flower `ClientApp`. It is made again from its directory for every message."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import Message
from flwr.clientapp import ClientApp

from unalike.api.sites import _consent, _reported
from unalike.config.validation import validated
from unalike.core.errors import InputError
from unalike.core.messages import Bytes
from unalike.core.settings import Settings
from unalike.deploy.flower import content as letters
from unalike.deploy.https.audit_log import AuditLog, described
from unalike.deploy.https.bodies import Body
from unalike.deploy.https.invites import Invite
from unalike.deploy.https.payloads import Payload
from unalike.deploy.site import joining, rejoining
from unalike.deploy.site import rows as site_rows
from unalike.deploy.site.consent import Consent
from unalike.deploy.site.site import Site
from unalike.disclosure.declarations import Scope
from unalike.disclosure.gate import DisclosureGate
from unalike.disclosure.minimums import MIN_PEOPLE
from unalike.engine.executors.selection import repeatable
from unalike.engine.storage.directory import RunDirectory
from unalike.engine.storage.files import read_json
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
    return Message(letters.packed(head, body), reply_to=message)


def _answer(node: _Node, content: Any) -> tuple[dict[str, Any], Bytes]:
    task, body, offer = letters.unpacked(content)
    if task.get("kind") == letters.WHO:
        return _GATE.release(task, {"name": node.name}), b""
    letter, code = Invite(node.name, "", None, "", offer), [*filter(None, node.code.split(","))]
    consent = _consent(letter, node.data, node.policy, node.share_scores, node.model, code, {})
    consent = replace(consent, flower=True)
    # A node outlives a run, so each has a directory of its own.
    directory = RunDirectory(Path(node.out) / consent.offer.run)
    if not node.yes or not rejoining.goes_on(directory, consent):
        _begin(directory, consent, node.yes)
    with directory.locked():
        if task.get("kind") != letters.FINISHED:
            return _logged(directory, consent, task, body)
        if directory.results.exists():
            directory.tidy()
            _reported(directory, read_json(directory.results))
    return _GATE.release(task, {}), b""


def _begin(directory: RunDirectory, consent: Consent, agreed: bool) -> None:
    shown = joining.preview(consent, site_rows.holding(consent.experiment, consent.name))
    words = "".join(f"\n- {line}" for line in shown["leaves"])
    if not agreed:
        raise InputError(
            f"Only the name was sent. With yes=true in the node's config, so is:{words}"
        )
    _LOG.info("unalike: this site's run is in %s. It sends:%s", directory.path, words)
    with directory.locked():
        directory.check_free(False)
        joining.start(directory, consent)


def _logged(
    directory: RunDirectory, consent: Consent, task: dict[str, Any], body: bytes
) -> tuple[dict[str, Any], Bytes]:
    log, key = AuditLog(directory.path / "log.jsonl"), str(task.pop("id", ""))[:32]

    def note(event: str, head: dict[str, Any], content: Bytes) -> None:
        label = Payload.of(head, Body.of([content], directory.path / "spool")).label
        log.add(event, site=consent.name, task=key, **described(label, head))

    note("task-received", task, body)
    rows = site_rows.holding(directory.experiment(), consent.name)
    head, reply = Site(directory, consent, rows, Progress(False)).answer(task, body)
    note("reply-sent", head, reply)
    log.sync()
    return head, reply
