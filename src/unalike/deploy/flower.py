"""The coordinator and the sites as Flower apps. `unalike.flower` has the public names.

A message's content is a task's or a reply's head and body. A site has one message out at a time,
and is made again from its directory for each.
"""

import json
import logging
import os
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from unalike.config.reading import experiment_for, merged
from unalike.core.errors import InputError, printable, quoted
from unalike.core.messages import Bytes
from unalike.core.settings import Settings, validated
from unalike.deploy.coordinator.service import CoordinatorService, list_sites
from unalike.deploy.https.audit_log import AuditLog, describe_payload
from unalike.deploy.https.invites import Invite, offer_for
from unalike.deploy.https.mailbox import Check, OpenTask, Refused, SiteReply
from unalike.deploy.https.payloads import EMPTY, Body, Payload, describe_excess, empty_spool
from unalike.deploy.outcome import report_outcome
from unalike.deploy.site import joining
from unalike.deploy.site.consent import Consent
from unalike.deploy.site.dataset import read_dataset
from unalike.disclosure.declarations import Scope
from unalike.disclosure.gate import DisclosureGate
from unalike.disclosure.minimums import MIN_PEOPLE
from unalike.engine.executors.selection import repeatable
from unalike.engine.storage.directory import COORDINATOR, RunDirectory
from unalike.study.progress import Progress

_TYPE = "query"
WHO, FINISHED = "who", "finished"
"""The kinds of task that HTTPS has no need of: a node's name, and the end of the run."""

_LAST_PATIENCE = 60.0
_SECONDS_A_PULL, _SECONDS_A_CALL, _TRIES = 0.05, 1.0, 3
Configure = Callable[[Mapping[str, Any]], Mapping[str, Any]]

_LOG = logging.getLogger("flwr")
# For what a node says before it knows the run, or outside its tasks.
_GATE = DisclosureGate(Scope(MIN_PEOPLE, flower=True))


def pack(head: dict[str, Any], body: Bytes = b"", offer: dict[str, Any] | None = None) -> Any:
    texts = {"head": json.dumps(head), "offer": json.dumps(offer)}
    # As an array, since Flower sends those in chunks.
    arrays = {"body": Array(np.frombuffer(body, np.uint8))} if len(body) else {}
    return RecordDict({"unalike": ConfigRecord(texts), "arrays": ArrayRecord(arrays)})


def unpack(content: Any) -> tuple[dict[str, Any], bytes, dict[str, Any]]:
    """The head, the body and the offer. Raises ValueError for any other content."""
    try:
        head, offer = (json.loads(content["unalike"][key]) or {} for key in ("head", "offer"))
        arrays = content["arrays"]
        body = arrays["body"].numpy().tobytes() if "body" in arrays else b""
    except (AttributeError, EOFError, KeyError, RecursionError, TypeError) as error:
        raise ValueError(f"it lacks {error}") from None
    if not isinstance(head, dict) or not isinstance(offer, dict):
        raise ValueError("its head is not a JSON object")
    return head, body, offer


def server_app(
    source: str | os.PathLike[str] | None,
    /,
    out: str | os.PathLike[str],
    *,
    clients: Sequence[str],
    compare: bool | Mapping[str, Any] = False,
    progress: bool = True,
    **settings: Any,
) -> Any:
    """An app that coordinates the nodes named `clients`, as `unalike.serve` does its sites.

    Where `out` holds this run already, the app goes on with it.
    """
    names = list_sites(clients, '`clients` must name each site once, as in ["north", "south"].')
    if isinstance(compare, Mapping):
        settings, compare = merged(settings, {"compare": compare}), True

    # Nodes import the same module, and have neither the experiment file nor `out`.
    def main(grid: Any, _: Any) -> None:
        experiment, _, given = experiment_for(source, None, None, settings)
        directory, said = RunDirectory.locate(out), Progress(progress)
        if directory.manifest.exists():
            # The sites have agreed to what the run began with, whatever the defaults are now.
            began = directory.experiment()
            if experiment.trees == "auto":
                experiment = experiment.but(trees=began.trees)
            if experiment.uplink.secure == "auto":
                experiment = experiment.but(uplink={"secure": began.uplink.secure})
        with repeatable(), directory.locked():
            service = CoordinatorService.of(experiment, compare, given.objects)
            offer = _start_or_check(directory, service, names)
            if not directory.results.exists():
                empty_spool(spool := directory.path / "spool")
                log = AuditLog.open(directory.path / "log.jsonl")
                queue = FlowerQueue(grid, spool, log, names, offer, service.waits_for_all(), said)
                service.run(directory, queue, said)
                queue.finish(_LAST_PATIENCE)
            report_outcome(directory)

    app = ServerApp()
    app.main()(main)
    return app


def _start_or_check(
    directory: RunDirectory, service: CoordinatorService, names: list[str]
) -> dict[str, Any]:
    if not directory.manifest.exists():
        directory.check_free(False)
        own = service.plan(names) | {"runtime": "flower"}
        directory.start(service.experiment, {}, COORDINATOR, coordinator=own)
    manifest = directory.read_manifest()
    own = manifest.get("coordinator", {})
    same = own.get("runtime") == "flower" and own["offer"]["compare"] == service.compare
    if not same or directory.experiment() != service.experiment:
        raise InputError(f"{directory.path} holds another run. Choose another `out`.")
    return own["offer"]


@dataclass
class FlowerQueue:
    """The `TaskQueue` over a grid. A site that fails stops a strict run, which can be resumed."""

    _grid: Any
    spool: Path
    _log: AuditLog
    active: list[str]
    _offer: dict[str, Any]
    _strict: bool
    _progress: Progress

    def __post_init__(self) -> None:
        self._open: dict[str, OpenTask] = {}
        self._nodes: dict[str, int] = {}
        self._names: dict[int, Any] = {}
        # By message id: the node, and the task or else None for the question of its name.
        self._out: dict[str, tuple[int, OpenTask | None]] = {}
        self._called = -_SECONDS_A_CALL

    def present(self, site: str) -> bool:
        return site in self._nodes

    def post(
        self, site: str, head: dict[str, Any], body: Body | None, *, most: int, check: Check
    ) -> str:
        task = OpenTask(secrets.token_hex(16), site, Payload.of(head, body or EMPTY), most, check)
        if site in self.active:
            self._open[task.id] = task
        return task.id

    def collect(self, timeout: float) -> list[SiteReply]:
        end = time.monotonic() + timeout
        while True:
            self._find_nodes()
            self._dispatch()
            replies = self._grid.pull_messages(list(self._out)) if self._out else ()
            answers = [answer for reply in replies if (answer := self._receive(reply))]
            if answers or time.monotonic() >= end:
                return answers
            time.sleep(_SECONDS_A_PULL)

    def pending(self, task: str) -> bool:
        return task in self._open

    def withdraw(self, task: str) -> None:
        self._open.pop(task, None)

    def show(self, **facts: Any) -> None:
        """Flower has a status of its own."""

    def finish(self, patience: float) -> None:
        """Tell the sites that they may clear their checkpoints away."""
        messages = [
            Message(pack({"kind": FINISHED}, offer=offer_for(self._offer, site)), node, _TYPE)
            for site, node in self._nodes.items()
            if site in self.active
        ]
        if messages:
            self._grid.send_and_receive(messages, timeout=patience)
        self._log.sync()

    def _find_nodes(self) -> None:
        """A node that restarts may have a new id. Of two with one name, the first keeps it."""
        if time.monotonic() > self._called + _SECONDS_A_CALL:
            self._called, online = time.monotonic(), set(self._grid.get_node_ids())
            self._names = {node: name for node, name in self._names.items() if node in online}
            self._out = {key: own for key, own in self._out.items() if own[0] in online}
            self._nodes = {site: node for site, node in self._nodes.items() if node in online}
            for node in online - self._names.keys() - {node for node, _ in self._out.values()}:
                self._push(node, None, pack({"kind": WHO}))
        invited = set(self.active)
        for node, name in self._names.items():
            if name in invited:
                self._nodes.setdefault(name, node)

    def _dispatch(self) -> None:
        busy = {node for node, _ in self._out.values()}
        for task in self._open.values():
            if (node := self._nodes.get(task.site)) is not None and node not in busy:
                busy.add(node)
                head, body = task.payload.head, task.payload.body
                facts = describe_payload(task.payload.header, head)
                self._log.add("task-sent", site=task.site, task=task.id, **facts)
                records = pack(
                    head | {"id": task.id}, body.read(), offer_for(self._offer, task.site)
                )
                self._push(node, task, records)

    def _push(self, node: int, task: OpenTask | None, records: Any) -> None:
        for key in self._grid.push_messages([Message(records, node, _TYPE)]):
            if key:
                self._out[key] = node, task

    def _receive(self, reply: Any) -> SiteReply | None:
        if (sent := self._out.pop(reply.metadata.reply_to_message_id, None)) is None:
            return None
        node, task = sent
        if task is None:
            self._enrol(node, reply)
        elif task.id not in self._open:
            self._log.add("reply-stale", site=task.site, task=task.id)
        elif reply.has_error():
            task.fetches += 1
            if task.fetches >= _TRIES:
                self._fail(task.site, f"Flower reports {quoted(reply.error.reason, 300)}.")
        else:
            return self._answer(task, reply.content)
        return None

    def _enrol(self, node: int, reply: Any) -> None:
        name = None
        # After an error it is asked again at the next look for nodes.
        if not reply.has_error():
            with suppress(ValueError):
                name = unpack(reply.content)[0].get("name")
            self._names[node] = name = name if isinstance(name, str) else None
        if name not in self.active:
            said = name and f"is called {quoted(name)}, which is not among the clients"
            self._progress.hint(f"Node {node} {said or 'gave no name'}, and takes no part.")

    def _answer(self, task: OpenTask, records: Any) -> SiteReply | None:
        facts: dict[str, Any] = {"site": task.site, "task": task.id}
        try:
            head, raw, _ = unpack(records)
            if head.get("declined"):
                self._fail(task.site, "It declined a task, and its node's log says why.")
                return None
            if len(raw) > task.most:
                raise Refused(describe_excess("reply", len(raw), task.most))
            payload = Payload.of(head, Body.of([raw], self.spool))
            facts |= describe_payload(payload.header, head)
            if task.check:
                task.check(head, payload.body)
        except InputError:
            raise
        except (Refused, ValueError) as refusal:
            reason = printable(str(refusal))[:400]
            self._log.add("reply-refused", **facts, reason=reason)
            if task.payload.head["kind"] != "work":
                self._fail(task.site, f"Its reply was refused ({reason.rstrip('.')}).")
                return None
            payload = Payload.of({"fault": f"its reply was refused ({reason})"}, EMPTY)
        else:
            self._log.add("reply-accepted", **facts)
        del self._open[task.id]
        return SiteReply(
            task.id, task.site, payload.head, payload.body, task.fetches, time.monotonic()
        )

    def _fail(self, site: str, reason: str) -> None:
        if self._strict:
            raise InputError(
                f"The site {quoted(site)} cannot go on. {reason} Mend that, or take it out of "
                "`clients`, and start the app again: it goes on where it was."
            )
        self._progress.notice(f"The run went on without {quoted(site)}. {reason}")
        self._log.add("dropped", site=site)
        self.active = [name for name in self.active if name != site]
        self._open = {key: task for key, task in self._open.items() if task.site != site}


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
            head, body = _answer_task(validated(_Node, ours, "node-config: "), message.content)
    except Exception as error:
        # Flower would send the error's text to the server, and that may quote the site's rows.
        _LOG.error("unalike: %s", error, exc_info=not isinstance(error, InputError))
        head, body = _GATE.release({"kind": "declined"}, {"declined": True}), b""
    return Message(pack(head, body), reply_to=message)


def _answer_task(node: _Node, received: Any) -> tuple[dict[str, Any], Bytes]:
    task, body, offer = unpack(received)
    if task.get("kind") == WHO:
        return _GATE.release(task, {"name": node.name}), b""
    invite, code = Invite(node.name, "", None, "", offer), [*filter(None, node.code.split(","))]
    consent = joining.draft_consent(
        invite, node.data, node.policy, node.share_scores, node.model, code
    )
    consent = replace(consent, flower=True)
    # A node outlives a run, so each has a directory of its own.
    directory = RunDirectory.locate(Path(node.out) / consent.offer.run)
    if not node.yes or not joining.has_joined(directory, consent):
        _begin(directory, consent, node.yes)
    with directory.locked():
        if task.get("kind") != FINISHED:
            return _answer_and_log(directory, consent, task, body)
        if directory.results.exists():
            directory.tidy()
            report_outcome(directory)
    return _GATE.release(task, {}), b""


def _begin(directory: RunDirectory, consent: Consent, agreed: bool) -> None:
    shown = joining.preview(consent, read_dataset(consent.experiment, consent.name))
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
