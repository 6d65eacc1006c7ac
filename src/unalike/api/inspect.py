"""`inspect`."""

from typing import Any

from unalike.config.reading import experiment_for
from unalike.data.prepare import prepare
from unalike.engine.executors.selection import repeatable
from unalike.inspection.inspect import inspect_data


def inspect(
    source: Any, /, *, target: str | None = None, client: str | None = None, **settings: Any
) -> dict[str, Any]:
    """How the data was read and how the clients differ, as plain JSON. Nothing is trained.

    `source` and `settings` are as for `run`. Only training rows are compared.

    Raises `InputError` where the data or the settings are at fault.
    """
    experiment, data, _ = experiment_for(source, target, client, settings)
    with repeatable():
        # It is how one looks into data that a run has refused.
        prepared = prepare(
            experiment.data.model_copy(update={"confirm": ["*"]}), experiment.seed, data
        )
        return inspect_data(prepared, experiment.data, experiment.seed)
