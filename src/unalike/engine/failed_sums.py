"""How likely a secure sum is to fail, which privacy for clients must count."""

from scipy.stats import binom

from unalike.engine.plan import Plan


def chance_of_failed_sum(plan: Plan, clients: int, real: bool) -> float:
    """A bound for the whole training. Where clients can drop out, there is none below 1."""
    if not plan.experiment.uplink.secure:
        return 0.0
    if real or plan.timed or plan.periods:
        return 1.0
    return chance_of_short_cohort(plan, clients)


def chance_of_short_cohort(plan: Plan, clients: int) -> float:
    """That some round's Poisson cohort is too small for a secure sum, by a union bound."""
    fewest, rate = plan.experiment.uplink.fewest, plan.experiment.schedule.fraction
    return min(float(binom.cdf(fewest - 1, clients, rate)) * plan.rounds, 1.0)
