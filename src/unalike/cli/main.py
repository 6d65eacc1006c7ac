"""The commands. Each imports what it needs as it runs, so `--help` does not wait for torch."""

import json
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import typer

from unalike.cli import sites
from unalike.cli.options import (
    Clients,
    Directory,
    Input,
    Json,
    Moved,
    Out,
    Overrides,
    Overwrite,
    Target,
    Workers,
)
from unalike.cli.outcome import fail, show, training
from unalike.core.errors import InputError, printable

app = typer.Typer(
    help="Federated learning among clients that are not alike.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_Form = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="FILE's form, as in data.dates=day-first."),
]


@app.command()
def demo(
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the run here.")] = None,
    workers: Workers = None,
    overwrite: Overwrite = False,
) -> None:
    """Run pFedES on built-in data, offline."""
    with training(out):
        from unalike.api import demo as demonstration

        show(demonstration.demo(out, workers=workers, overwrite=overwrite), out)


@app.command()
def run(
    source: Input,
    out: Out,
    target: Target = None,
    client: Clients = None,
    overrides: Overrides = None,
    workers: Workers = None,
    overwrite: Overwrite = False,
) -> None:
    """Train one method, and score every client beside training alone."""
    with training(out):
        from unalike.api import run as running
        from unalike.config.reading import assignments

        own: dict[str, Any] = {"workers": workers, "overwrite": overwrite}
        settings = assignments(overrides or [])
        show(running.run(source, out, target=target, client=client, **own, **settings), out)


@app.command()
def compare(
    source: Input,
    out: Out,
    target: Target = None,
    client: Clients = None,
    methods: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Such as fedavg,fedper+spc. Default: those that suit."),
    ] = None,
    seeds: Annotated[int | None, typer.Option(help="Repeat it all on this many splits.")] = None,
    budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="End in about this time.")
    ] = None,
    sweeps: Annotated[
        list[str] | None,
        typer.Option("--sweep", metavar="KEY=A,B", help="Repeat it all for each value of a key."),
    ] = None,
    overrides: Overrides = None,
    workers: Workers = None,
    overwrite: Overwrite = False,
) -> None:
    """Tune and compare methods, choose a model for each client, and say whether to federate."""
    with training(out):
        from unalike.api import run as running
        from unalike.config.reading import assignments, merged, swept

        own: dict[str, Any] = {"methods": methods, "seeds": seeds, "budget": budget}
        own |= {"workers": workers, "overwrite": overwrite}
        settings = merged(assignments(overrides or []), swept(sweeps or []))
        show(running.compare(source, out, target=target, client=client, **own, **settings), out)


@app.command()
def inspect(
    source: Input,
    target: Target = None,
    client: Clients = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Say how the data was read, and how the clients differ."""
    from unalike.api import inspect as inspecting
    from unalike.cli.inspection import show_inspection
    from unalike.config.reading import assignments

    found = inspecting.inspect(source, target=target, client=client, **assignments(overrides or []))
    if as_json:
        print(json.dumps(found, indent=1))
    else:
        show_inspection(found)


@app.command()
def resume(directory: Directory, workers: Workers = None) -> None:
    """Go on after a stop or a crash."""
    with training(directory):
        from unalike.api import run as running

        show(running.resume(directory, workers=workers), directory)


@app.command()
def report(
    directory: Directory,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Write the curves for TensorBoard too.")
    ] = False,
) -> None:
    """Write report.html and its tables again."""
    from unalike.api import report as reporting

    print(printable(str(reporting.report(directory, tensorboard=tensorboard))))


@app.command()
def predict(
    directory: Directory,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The rows to predict.")],
    client: Annotated[str, typer.Option(metavar="NAME", help="Whose model predicts.")],
    out: Annotated[Path, typer.Option(metavar="CSV", help="Where the predictions go.")],
    model: Moved = None,
    method: Moved = None,
    overrides: _Form = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a file that is not earlier predictions.")
    ] = False,
    trust_inputs: Annotated[
        bool, typer.Option("--trust-inputs", help="Score rows that are unlike the training rows.")
    ] = False,
) -> None:
    """Predict with one client's model, a row for each input row."""
    from unalike.api import predict as predicting

    form = _data_keys("predict", overrides)
    own: dict[str, Any] = {"model": model, "method": method, "overwrite": overwrite}
    predicting.predict(
        directory, file, client, out=out, data=form, trust_inputs=trust_inputs, **own
    )


@app.command()
def export(
    directory: Directory,
    client: Annotated[str, typer.Option(metavar="NAME", help="Whose model is written.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    onnx: Annotated[bool, typer.Option(help="Write ONNX too.")] = True,
    model: Moved = None,
    method: Moved = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an export.")] = False,
    include: Annotated[
        str | None,
        typer.Option(
            metavar="graph|users|values", help="Also write this part of the client's data."
        ),
    ] = None,
) -> None:
    """Write one client's model and its encoding, for use without unalike."""
    from unalike.api import export as exporting

    code = {"model": model, "method": method}
    exporting.export(
        directory, client, out, onnx=onnx, overwrite=overwrite, include=include, **code
    )


@app.command()
def onboard(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A finished run, or its welcome folder.")
    ],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The newcomer's labelled rows.")],
    client: Annotated[str, typer.Option(metavar="NAME", help="The newcomer's name.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where its model is written.")],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Its model. Default: the run's first.")
    ] = None,
    method: Moved = None,
    overrides: _Form = None,
    overwrite: Overwrite = False,
) -> None:
    """Give a client that never took part a model of its own, from a few rows."""
    with training(None):
        from unalike.api import onboard as onboarding
        from unalike.cli.results import show_newcomer

        own: dict[str, Any] = {"model": model, "method": method, "overwrite": overwrite}
        form = _data_keys("onboard", overrides)
        show_newcomer(onboarding.onboard(directory, file, client, out, data=form, **own))


@app.command()
def schema() -> None:
    """Print the JSON Schema of the experiment file, for editors."""
    print(resources.files("unalike").joinpath("config/schema.json").read_text("utf-8"), end="")


@app.command()
def methods(
    as_json: Json = False,
    check: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Hold this method, or FILE.py:NAME, to the contract."),
    ] = None,
) -> None:
    """List the methods and their options, or check one."""
    from unalike.cli.results import show_methods
    from unalike.methods import catalogue
    from unalike.testing import check as contract

    if check is not None:
        clauses = contract.check(check)
        lines = (printable(str(clause)) for clause in clauses)
        print(json.dumps(list(map(vars, clauses)), indent=1) if as_json else "\n".join(lines))
        if any(clause.failed for clause in clauses):
            fail("The method breaks the contract.", 1)
    elif as_json:
        print(json.dumps(catalogue(), indent=1))
    else:
        show_methods(catalogue())


@app.command()
def audit(
    directory: Directory,
    witness: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The other side's log.jsonl, to check by.")
    ] = None,
    model: Moved = None,
    method: Moved = None,
    as_json: Json = False,
) -> None:
    """Check the log's chain, list what left each client, and measure what the run reveals."""
    from unalike.api import audit as auditing
    from unalike.cli.auditing import show_audit

    found = auditing.audit(directory, witness=witness, model=model, method=method)
    if as_json:
        print(json.dumps(found, indent=1))
    else:
        show_audit(found)


app.add_typer(sites.app)


def _data_keys(command: str, overrides: list[str] | None) -> dict[str, Any]:
    from unalike.config.reading import assignments

    settings = assignments(overrides or [])
    form = settings.pop("data", {})
    if settings or not isinstance(form, dict):
        raise InputError(
            f"{command} takes only keys of [data], such as data.dates. Remove the rest."
        )
    return form


def main() -> None:
    try:
        app(prog_name="unalike")
    except InputError as error:
        fail(f"Error: {error}", 2)
