"""Where clients share nothing, each may keep a round of its own.

One round for all is chosen mostly by the large clients' rows, and may leave a small one half
trained. But a small client's few rows choose badly. So a client departs from the common round only
where its own is clearly better.
"""

import math
from collections.abc import Sequence

_NOTICEABLE = 0.01

RoundScore = Sequence[float]
"""One client's validation rows, its loss on them, and its score signed so that higher is better."""


def score_round(sums: Sequence[float], sign: int) -> RoundScore:
    """From its four validation sums, which must be of some rows."""
    rows, loss, scored, score = sums
    return rows, loss / rows, sign * score / (scored or 1)


def improves(new: RoundScore, best: RoundScore | None) -> bool:
    return best is None or new[1] < best[1] * (1 - _NOTICEABLE)


def is_clearly_better(best: RoundScore, common: RoundScore | None) -> bool:
    rows, loss, score = best[:3]
    # Half a rough standard error of the loss.
    return common is None or (common[1] > loss * (1 + 0.5 / math.sqrt(rows)) and score >= common[2])
