"""How many people must be behind whatever leaves a client, in a simulation and at a real site."""

from unalike.core.small_cells import MIN_PEOPLE

ONLY_RECEIVES = (
    "too few people train there for an update that is not masked (twice data.min_count), so it "
    "only receives. Nothing that it learns is sent."
)


def site_min_count(offered: int, own: int | None) -> int:
    """A coordinator can raise the minimum count. Only the site itself can lower it."""
    return max(offered, MIN_PEOPLE) if own is None else own


def fewest_to_send(min_count: int) -> int:
    """The training people that an unmasked update needs, since it shows more than a mean does."""
    return 2 * min_count if min_count > 1 else 1


def disclosed_rows(rows: int, people: int, min_count: int, training: bool) -> int:
    """A count of too few people is given as 0, or for training rows as 1, meaning "some"."""
    return rows if people >= min_count else min(rows, int(training))
