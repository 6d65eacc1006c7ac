"""A site's answer to each task: with PyTorch or without, over HTTPS or under Flower.

Whatever it needs after a crash is in files, so it can be made anew between any two tasks.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from unalike.core.best_round import score_round
from unalike.core.checksums import is_sound
from unalike.core.errors import InputError, quoted
from unalike.core.messages import decode_checked, pieces
from unalike.core.tensor_files import header_of, parse_header
from unalike.deploy.https.invites import Invite
from unalike.deploy.https.payloads import EMPTY, STATE_LOST, Body
from unalike.deploy.https.task_client import Rejected, TaskClient
from unalike.deploy.protocol.tasks import Adopt, Hello, Mask, SurveyTask, Work, parsed
from unalike.deploy.site.best_round import RoundHistory
from unalike.deploy.site.client import NotFinite, Reply, SiteClient, SiteTraining
from unalike.deploy.site.masks import SiteMasks
from unalike.disclosure.gate import DisclosureGate, not_agreed
from unalike.engine.requests import DELIVER, NOT_FINITE, VALIDATE

Say = Callable[[str], None]

# A site that has its results asks this long whether its last reply came through.
_LAST_PATIENCE = 30.0


class Site:
    """`folder` is the site's directory. `say` tells its operator, and `warn` the results too."""

    def __init__(self, client: SiteClient, folder: Path, say: Say, warn: Say | None = None) -> None:
        self.client, self._folder = client, folder
        self._say, self._warn = say, warn or say
        self._masks = SiteMasks(client.work, client.scope.min_sites)
        self._current: tuple[object, SiteTraining] | None = None

    def take_part(self, invite: Invite, hint: str | None = None) -> bool:
        """Answer tasks over HTTPS until the end. Returns whether the last reply was accepted.

        A refused update costs the site that round. With a `hint` of what to mend, it stops.
        """
        results, closed = self._folder / "results.json", False
        with TaskClient(invite, self._folder, self._say) as link:
            while not closed and (
                task := link.next(_LAST_PATIENCE if results.exists() else math.inf)
            ):
                head, body = self.answer(task.head, task.body)
                try:
                    closed = link.reply(task, head, body) and task.head["kind"] == "close"
                except Rejected as error:
                    if hint or task.head["kind"] != "work" or "fault" in head:
                        words = f"The coordinator refused this site's reply. {error} {hint or ''}"
                        raise InputError(words.rstrip()) from None
                    self._warn(f"The coordinator refused a reply. {error}")
                    with suppress(Rejected):
                        fault = {"fault": f"its reply was refused ({error})"[:500]}
                        link.reply(task, self._release(task.head, fault, EMPTY))
        if not results.exists():
            raise InputError(
                "The run has finished without this site, which came too late or was out of reach "
                "at the end. Ask the coordinator for another run."
            )
        return closed

    def answer(self, task: Mapping[str, Any], body: Body) -> tuple[dict[str, Any], Body]:
        """The reply as it leaves. Raises InputError for what this site has not agreed to."""
        try:
            head, content = self._dispatch(task, body)
            reply = Body.of(content, self._folder / "spool")
        except NotFinite:
            head, reply = {"fault": NOT_FINITE}, EMPTY
        if head.get("fault") == NOT_FINITE:
            self._say(f"Round {task['round']} does not count here: {NOT_FINITE}.")
        return self._release(task, head, reply), reply

    def _release(self, task: Mapping[str, Any], head: dict[str, Any], body: Body) -> dict[str, Any]:
        """The one way out."""
        scope = self._current[1].scope if self._current else self.client.scope
        entries = parse_header(header_of(body.path or body.read()))
        shapes = [(entry.key.partition("/")[0], entry.shape) for entry in entries]
        return DisclosureGate(scope).release(task, head, shapes)

    def _dispatch(self, task: Mapping[str, Any], body: Body) -> Reply:
        client, masks = self.client, self._masks
        match task.get("kind"):
            case "hello":
                return Hello(**client.describe(), key=masks.key.public).model_dump(), ()
            case "survey":
                asked = parsed(SurveyTask, task)
                return {}, masks.mask_sum(*client.survey(asked.op, body, masks.key.seed), asked)
            case "adopt":
                self._current = None
                return client.adopt(parsed(Adopt, task), body) | {"key": masks.key.public}, ()
            case "work":
                return self._work(parsed(Work, task), body)
            case "mask":
                return masks.mask_held(parsed(Mask, task), body, self._training_of)
            case "choose" if client.scope.chooses:
                return {}, masks.mask_sum(*client.choose(task), parsed(SurveyTask, task))
            case "close":
                return {"shared": client.close(task, body)}, ()
        raise not_agreed(f"a task of the kind {quoted(task.get('kind'))}")

    def _training_of(self, task: Work) -> SiteTraining:
        key = task.training, task.settings, task.model
        if self._current is None or self._current[0] != key:
            self._current = key, self.client.open_training(task)
        return self._current[1]

    def _work(self, task: Work, message: Body) -> Reply:
        training, version = self._training_of(task), task.version
        history = RoundHistory.read(training.folder)
        _prune_states(training, {*task.keep, *history.versions})
        if task.op == DELIVER and task.store:
            version = history.choose_version(task.round, version)
        if version and not is_sound(state := training.state_file(version)):
            # The coordinator then takes the training back to its start, at every site.
            training.check_restart(task, state)
            self._say(f"{state} is missing or damaged, so that training starts again.")
            return {"fault": STATE_LOST}, ()
        done, content = training.run(task, version, message)
        head = done.model_dump(exclude_defaults=True)
        if done.fault or done.withheld:
            return head, ()
        if task.op == VALIDATE and task.own_round and content is not None:
            reply = decode_checked(b"".join(content), "numpy")
            sums, improved = reply["validation"]["sums"].tolist(), False
            if sums[0] and training.sign:
                improved = history.add(task.round, score_round(sums, training.sign), task.version)
            content = pieces(reply | {"improved": {"clients": np.array(improved, np.int64)}})
        if training.masked and (content is not None or task.group):
            said, content = self._masks.mask_or_hold(task, b"".join(content or ()), training)
            head |= said
        return head, content or ()


def _prune_states(training: SiteTraining, keep: set[int]) -> None:
    training.states.mkdir(parents=True, exist_ok=True)
    for path in training.states.glob(f"{training.state_prefix}[1-9]*.safetensors"):
        if int(path.name.split(".")[-2]) not in keep:
            path.unlink()
