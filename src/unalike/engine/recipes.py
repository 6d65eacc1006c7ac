"""From the `[method]` table to a Method: a built-in one or the user's, with its options."""

import inspect
from collections.abc import Mapping
from typing import Any

import unalike.methods  # noqa: F401 (fills the registry)
from unalike.config.experiment import CommonOptions, Experiment, MethodSettings
from unalike.core import registry
from unalike.core.errors import InputError, quoted, said, suggestion
from unalike.core.method import Method
from unalike.core.settings import validated
from unalike.methods.base.corrections import CORRECTIONS
from unalike.models import user_models
from unalike.models.factory import GIVEN, label


def make_method(settings: MethodSettings, objects: Mapping[str, Any]) -> tuple[Method, str]:
    """The method, and how its means weigh the clients."""
    entry, correction = entry_for(settings.name or "", objects), settings.correction
    if correction is not None and correction not in CORRECTIONS:
        hint = suggestion(correction, CORRECTIONS)
        raise InputError(f"method.correction: there is no {quoted(correction)}. {hint}")
    known = [*entry.options.model_fields, *CommonOptions.model_fields]
    try:
        for key in sorted(settings.options.keys() - set(known)):
            hint = suggestion(key, ["name", "correction", *known])
            raise InputError(f"it has no option {quoted('method.' + key)}. {hint}")
        its = {k: v for k, v in settings.options.items() if k in entry.options.model_fields}
        rest = {key: value for key, value in settings.options.items() if key not in its}
        common = validated(CommonOptions, rest, "method.")
        method = _call_recipe(entry, dict(validated(entry.options, its, "method.")))
        return _apply_common_options(method, correction, common), common.weighting
    except InputError as error:
        raise refusal(settings, error) from None


def entry_for(name: str, objects: Mapping[str, Any]) -> registry.RegisteredMethod:
    if name in objects or ".py:" in name:
        return registry.RegisteredMethod(
            label(name), objects[name] if name in objects else user_models.from_file(name)
        )
    if name.startswith(GIVEN):
        raise InputError(
            f"The run was given the method {quoted(label(name))} from Python, and stores no code. "
            "Pass it again as `method`, in a list if there were several."
        )
    if name.endswith(".py"):
        raise InputError(f"Name the function that makes the method: {name}:my_method.")
    if (entry := registry.registered(name)) is None:
        hint = suggestion(name, registry.names())
        raise InputError(f"method.name: there is no {quoted(name)}. {hint}")
    return entry


def with_defaults(experiment: Experiment, objects: Mapping[str, Any]) -> Experiment:
    """Every option of its method written out, so that a stored run outlives a change of default."""
    experiment = experiment.but(train={"weight_decay": experiment.train.weight_decay or 0.0})
    if experiment.method.name is None:
        return experiment
    defaults = entry_for(experiment.method.name, objects).defaults
    plain = {k: v for k, v in defaults.items() if isinstance(v, bool | int | float | str)}
    return experiment.but(method=plain | experiment.method.options)


def refusal(settings: MethodSettings, reason: InputError) -> InputError:
    return InputError(f"The method {quoted(label(settings.name or ''))} cannot run: {reason}")


def _call_recipe(entry: registry.RegisteredMethod, options: dict[str, Any]) -> Method:
    try:
        method = entry.recipe(**options)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"making it raised {said(error)}. Mend it.") from error
    if not isinstance(method, Method):
        raise InputError(
            f"its function gave a {type(method).__name__}. Make it return a Method, such as "
            "unalike.kit.Averaging()."
        )
    return method


def _apply_common_options(method: Method, correction: str | None, common: CommonOptions) -> Method:
    given = common.model_dump(exclude_none=True)
    if step := {k.removeprefix("server_"): v for k, v in given.items() if k.startswith("server_")}:
        method = method.with_server_step(**step)
    strength = {} if common.correction_mu is None else {"mu": common.correction_mu}
    if strength and not (
        correction and "mu" in inspect.signature(CORRECTIONS[correction]).parameters
    ):
        raise InputError('method.correction_mu is for the corrections "prox" and "dyn". Remove it.')
    return method.with_correction(CORRECTIONS[correction](**strength)) if correction else method
