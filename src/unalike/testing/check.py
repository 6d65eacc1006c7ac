"""What every method must do, as checks that its author can run. The built-in ones all pass."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from unalike.core.method import Method
from unalike.engine.executors.selection import repeatable
from unalike.testing.clauses import CLAUSES, explain
from unalike.testing.method_under_test import MethodUnderTest
from unalike.testing.observed_run import NotApplicable, Violation


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one clause. Unless it passed, `reason` says why."""

    clause: str
    status: Literal["passed", "failed", "not applicable"]
    reason: str = ""

    @property
    def failed(self) -> bool:
        return self.status == "failed"

    def __str__(self) -> str:
        return f"{self.clause}: {self.status}. {self.reason}".strip()


def check(method: str | Callable[..., Method], /, **options: object) -> list[CheckResult]:
    """Run a method on small, made-up federations, and return a result for each clause.

    `method` is a name, "file.py:function", or a function that returns a Method. `options` are the
    other keys of the `[method]` table. Options that name clients can use "a" to "d".

    Raises `InputError` if there is no such method, or it does not take those options.
    """
    with tempfile.TemporaryDirectory(prefix="unalike-") as folder, repeatable():
        subject = MethodUnderTest({"name": method, **options}, Path(folder))
        return [_try_clause(words, clause, subject) for words, clause in CLAUSES.items()]


def _try_clause(
    words: str, clause: Callable[[MethodUnderTest], None], subject: MethodUnderTest
) -> CheckResult:
    try:
        clause(subject)
    except NotApplicable as reason:
        return CheckResult(words, "not applicable", str(reason))
    except Violation as reason:
        return CheckResult(words, "failed", str(reason))
    except Exception as error:
        return CheckResult(words, "failed", explain(error))
    return CheckResult(words, "passed")
