"""Secure aggregation: the coordinator learns the sum of the replies, and no single one.

`OneTripSum` is the server's half where all who are asked answer, and `masking.pairs` a site's.
Otherwise it is double masking with dropout recovery (Bonawitz et al., 2017), with `Masker` at a
client and `secure_sum` at the server. Large cohorts mask on sparse graphs (Bell et al., 2020).
"""

from unalike.aggregation.secure.client import Declined, Masker
from unalike.aggregation.secure.one_trip import OneTripSum
from unalike.aggregation.secure.server import Converse, Sums, TooFew, require, secure_sum
from unalike.aggregation.secure.stages import STAGES, most_bytes

__all__ = [
    "STAGES",
    "Converse",
    "Declined",
    "Masker",
    "OneTripSum",
    "Sums",
    "TooFew",
    "most_bytes",
    "require",
    "secure_sum",
]
