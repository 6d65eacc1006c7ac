"""The coordinator's `TaskQueue` over a Flower grid. A site has one message out at a time."""

import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flwr.app import Message

from unalike.core.errors import InputError, printable, quoted
from unalike.deploy.flower import content
from unalike.deploy.https.audit_log import AuditLog, describe_payload
from unalike.deploy.https.mailbox import Check, OpenTask, Refused, SiteReply
from unalike.deploy.https.payloads import EMPTY, Body, Payload, describe_excess
from unalike.study.progress import Progress

_SECONDS_A_PULL, _SECONDS_A_CALL, _TRIES = 0.05, 1.0, 3


class FlowerQueue:
    """A site that fails stops a `strict` run, which can be resumed. Another goes on without it."""

    def __init__(
        self,
        grid: Any,
        spool: Path,
        log: AuditLog,
        sites: Sequence[str],
        offer: dict[str, Any],
        strict: bool,
        progress: Progress,
    ) -> None:
        self.spool, self._log, self.active = spool, log, list(sites)
        self._grid, self._offer, self._strict, self._progress = grid, offer, strict, progress
        self._open: dict[str, OpenTask] = {}
        self._nodes: dict[str, int] = {}
        self._names: dict[int, Any] = {}
        # By message id: the node, and the task or else None for the question of its name.
        self._out: dict[str, tuple[int, OpenTask | None]] = {}
        self._called = -_SECONDS_A_CALL

    def present(self, site: str) -> bool:
        return site in self._nodes

    def post(
        self,
        site: str,
        head: dict[str, Any],
        body: Body | None = None,
        *,
        most: int,
        check: Check | None = None,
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
        records = content.pack({"kind": content.FINISHED}, offer=self._offer)
        nodes = [node for site, node in self._nodes.items() if site in self.active]
        if messages := [Message(records, node, content.TYPE) for node in nodes]:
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
                self._push(node, None, content.pack({"kind": content.WHO}))
        invited = set(self.active)
        for node, name in self._names.items():
            if name in invited:
                self._nodes.setdefault(name, node)

    def _dispatch(self) -> None:
        busy = {node for node, _ in self._out.values()}
        for task in self._open.values():
            if (node := self._nodes.get(task.site)) is not None and node not in busy:
                busy.add(node)
                head, facts = (
                    task.payload.head,
                    describe_payload(task.payload.header, task.payload.head),
                )
                self._log.add("task-sent", site=task.site, task=task.id, **facts)
                records = content.pack(
                    head | {"id": task.id}, task.payload.body.read(), self._offer
                )
                self._push(node, task, records)

    def _push(self, node: int, task: OpenTask | None, records: Any) -> None:
        for key in self._grid.push_messages([Message(records, node, content.TYPE)]):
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
        try:
            name = None if reply.has_error() else content.unpack(reply.content)[0].get("name")
        except ValueError:
            name = None
        # After an error it is asked again at the next look for nodes.
        if not reply.has_error():
            self._names[node] = name = name if isinstance(name, str) else None
        if name not in self.active:
            said = (
                f"is called {quoted(name)}, which is not among the clients"
                if name
                else "gave no name"
            )
            self._progress.hint(f"Node {node} {said}, and takes no part.")

    def _answer(self, task: OpenTask, records: Any) -> SiteReply | None:
        facts: dict[str, Any] = {"site": task.site, "task": task.id}
        try:
            head, raw, _ = content.unpack(records)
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
