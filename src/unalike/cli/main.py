"""The commands. The library loads on first use, so that `--help` does not wait for torch."""

import json
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

import unalike
from unalike.cli import printing
from unalike.core.errors import InputError, printable

app = typer.Typer(
    help="Federated learning among clients that are not alike.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Directory = Annotated[Path, Argument(metavar="DIR", help="The run directory.")]
Input = Annotated[str, Argument(metavar="INPUT", help="An experiment file, or data with --target.")]
Updated = Annotated[
    str | None,
    Argument(metavar="INPUT", help="An experiment file, or data with --target or --from."),
]
Earlier = Annotated[
    Path | None,
    Option("--from", metavar="DIR", help="Update this earlier run. Its settings are the defaults."),
]
Out = Annotated[Path, Option(metavar="DIR", help="Where the run is written.")]
Target = Annotated[str | None, Option(help="The column to predict.")]
Clients = Annotated[str | None, Option(help="The column that names the clients.")]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a key, as in train.lr=0.01."),
]
Moved = Annotated[
    str | None, Option(metavar="FILE.py:NAME", help="Where your own code for it is now.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Workers = Annotated[int | None, Option(help="Worker processes. Default: the usable cores.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a run that is in --out.")]
Name = Annotated[str, Argument(metavar="NAME", help="The site.")]
Form = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="FILE's form, as in data.dates=day-first."),
]


@app.command()
def demo(
    out: Annotated[Path | None, Option(metavar="DIR", help="Keep the run here.")] = None,
    workers: Workers = None,
    overwrite: Overwrite = False,
) -> None:
    """Run pFedES on built-in data, offline."""
    with _training(out):
        _finish(unalike.demo(out, workers=workers, overwrite=overwrite), out)


@app.command()
def run(
    out: Out,
    source: Updated = None,
    earlier: Earlier = None,
    target: Target = None,
    client: Clients = None,
    overrides: Overrides = None,
    workers: Workers = None,
    overwrite: Overwrite = False,
) -> None:
    """Train one method, and score every client beside training alone."""
    with _training(out):
        options = {**_settings(overrides), "workers": workers, "overwrite": overwrite}
        options["earlier"] = _check_input(source, earlier)
        _finish(unalike.run(source, out, target=target, client=client, **options), out)


@app.command()
def compare(
    out: Out,
    source: Updated = None,
    earlier: Earlier = None,
    target: Target = None,
    client: Clients = None,
    methods: Annotated[
        str | None,
        Option(metavar="A,B", help="Such as fedavg,fedper+spc. Default: those that suit."),
    ] = None,
    seeds: Annotated[int | None, Option(help="Repeat it all on this many splits.")] = None,
    budget: Annotated[
        float | None, Option(metavar="SECONDS", help="End in about this time.")
    ] = None,
    sweeps: Annotated[
        list[str] | None,
        Option("--sweep", metavar="KEY=A,B", help="Repeat it all for each value of a key."),
    ] = None,
    overrides: Overrides = None,
    workers: Workers = None,
    overwrite: Overwrite = False,
) -> None:
    """Tune and compare methods, choose a model for each client, and say whether to federate."""
    with _training(out):
        options = {**_settings(overrides, sweeps), "workers": workers, "overwrite": overwrite}
        options |= {"methods": methods, "seeds": seeds, "budget": budget}
        options["earlier"] = _check_input(source, earlier)
        _finish(unalike.compare(source, out, target=target, client=client, **options), out)


@app.command()
def inspect(
    source: Input,
    target: Target = None,
    client: Clients = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Say how the data was read, and how the clients differ."""
    found = unalike.inspect(source, target=target, client=client, **_settings(overrides))
    _print(found, as_json, printing.print_inspection)


@app.command()
def resume(directory: Directory, workers: Workers = None) -> None:
    """Go on after a stop or a crash."""
    with _training(directory):
        _finish(unalike.resume(directory, workers=workers), directory)


@app.command()
def report(
    directory: Directory,
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Write the curves for TensorBoard too.")
    ] = False,
) -> None:
    """Write report.html and its tables again."""
    print(printable(str(unalike.report(directory, tensorboard=tensorboard))))


@app.command()
def predict(
    directory: Directory,
    file: Annotated[Path, Argument(metavar="FILE", help="The rows to predict.")],
    client: Annotated[str, Option(metavar="NAME", help="Whose model predicts.")],
    out: Annotated[Path, Option(metavar="CSV", help="Where the predictions go.")],
    model: Moved = None,
    method: Moved = None,
    overrides: Form = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a file that is not earlier predictions.")
    ] = False,
    trust_inputs: Annotated[
        bool, Option("--trust-inputs", help="Score rows that are unlike the training rows.")
    ] = False,
    horizon: Annotated[
        list[float] | None,
        Option(metavar="TIME", help="Under data.event, add the risk of an event by this time."),
    ] = None,
) -> None:
    """Predict with one client's model, a row for each input row."""
    options: dict[str, Any] = {"model": model, "method": method, "overwrite": overwrite}
    options |= {"data": _data_keys("predict", overrides), "trust_inputs": trust_inputs}
    unalike.predict(directory, file, client, out=out, horizon=horizon or (), **options)


@app.command()
def evaluate(
    directory: Directory,
    file: Annotated[Path, Argument(metavar="FILE", help="New rows, with their labels if known.")],
    client: Annotated[str, Option(metavar="NAME", help="Whose model is scored.")],
    out: Annotated[Path | None, Option(metavar="HTML", help="Write a report here.")] = None,
    model: Moved = None,
    method: Moved = None,
    overrides: Form = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a file that is not an earlier report.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Score one client's model on new rows, and look for drift. An alarm exits with 3."""
    from unalike.cli.evaluation import print_evaluation

    options: dict[str, Any] = {"model": model, "method": method, "overwrite": overwrite}
    form = _data_keys("evaluate", overrides)
    found = unalike.evaluate(directory, file, client, out=out, data=form, **options)
    _print(found, as_json, print_evaluation)
    if found["alarm"]:
        sys.exit(3)


@app.command()
def export(
    directory: Directory,
    client: Annotated[str, Option(metavar="NAME", help="Whose model is written.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write.")],
    onnx: Annotated[bool, Option(help="Write ONNX too.")] = True,
    model: Moved = None,
    method: Moved = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an export.")] = False,
    include: Annotated[
        str | None,
        Option(metavar="graph|users|values", help="Also write this part of the client's data."),
    ] = None,
) -> None:
    """Write one client's model and its encoding, for use without unalike."""
    code = {"model": model, "method": method}
    unalike.export(directory, client, out, onnx=onnx, overwrite=overwrite, include=include, **code)


@app.command()
def onboard(
    directory: Annotated[
        Path, Argument(metavar="DIR", help="A finished run, or its welcome folder.")
    ],
    file: Annotated[Path, Argument(metavar="FILE", help="The newcomer's labelled rows.")],
    client: Annotated[str, Option(metavar="NAME", help="The newcomer's name.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where its model is written.")],
    model: Annotated[
        str | None, Option(metavar="NAME", help="Its model. Default: the run's first.")
    ] = None,
    method: Moved = None,
    overrides: Form = None,
    overwrite: Overwrite = False,
) -> None:
    """Give a client that never took part a model of its own, from a few rows."""
    with _training(None):
        from unalike.cli.results import print_newcomer

        options: dict[str, Any] = {"model": model, "method": method, "overwrite": overwrite}
        form = _data_keys("onboard", overrides)
        print_newcomer(unalike.onboard(directory, file, client, out, data=form, **options))


@app.command()
def schema() -> None:
    """Print the JSON Schema of the experiment file, for editors."""
    print(resources.files("unalike").joinpath("config/schema.json").read_text("utf-8"), end="")


@app.command()
def methods(
    as_json: Json = False,
    check: Annotated[
        str | None,
        Option(metavar="NAME", help="Hold this method, or FILE.py:NAME, to the contract."),
    ] = None,
) -> None:
    """List the methods and their options, or check one."""
    if check is None:
        return _print(unalike.methods(), as_json, printing.print_methods)
    from unalike import kit

    clauses = kit.check(check)
    lines = (printable(str(clause)) for clause in clauses)
    print(json.dumps(list(map(vars, clauses)), indent=1) if as_json else "\n".join(lines))
    if any(clause.failed for clause in clauses):
        _fail("The method breaks the contract.", 1)


@app.command()
def audit(
    directory: Directory,
    witness: Annotated[
        Path | None, Option(metavar="FILE", help="The other side's log.jsonl, to check by.")
    ] = None,
    model: Moved = None,
    method: Moved = None,
    as_json: Json = False,
) -> None:
    """Check the log's chain, list what left each client, and measure what the run reveals."""
    found = unalike.audit(directory, witness=witness, model=model, method=method)
    _print(found, as_json, printing.print_audit)


@app.command()
def serve(
    out: Out,
    source: Annotated[
        str | None,
        Argument(metavar="INPUT", help="An experiment file. Its data.source is ignored."),
    ] = None,
    clients: Annotated[
        str | None, Option(metavar="A,B", help="The sites. With --from, by default the same.")
    ] = None,
    earlier: Earlier = None,
    listen: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Default: 127.0.0.1:8443.")
    ] = None,
    public_url: Annotated[
        str | None, Option(metavar="URL", help="The address that the invites give.")
    ] = None,
    certificate: Annotated[
        Path | None, Option(metavar="PEM", help="Your own, in place of one that is made.")
    ] = None,
    key: Annotated[Path | None, Option(metavar="PEM", help="That certificate's key.")] = None,
    trust: Annotated[
        Path | None, Option(metavar="PEM", help="The authority that sites are to trust.")
    ] = None,
    compare: Annotated[
        bool | None, Option(help="Compare methods, and give each site its verdict.")
    ] = None,
    methods: Annotated[str | None, Option(metavar="A,B", help="Those to compare.")] = None,
    target: Target = None,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
) -> None:
    """Coordinate real sites, over HTTPS."""
    with _training(out):
        settings = _settings(overrides)
        keys = settings.pop("compare", {})
        if methods and not compare:
            raise InputError("--methods is for a comparison. Add --compare, or set method.name.")
        if not isinstance(keys, dict) or (keys and not compare):
            raise InputError("--set compare.KEY=VALUE is for a comparison, which --compare starts.")
        keys |= {"methods": [name.strip() for name in methods.split(",")]} if methods else {}
        options: dict[str, Any] = {"certificate": certificate, "key": key, "trust": trust}
        options |= {"clients": clients, "listen": listen, "public_url": public_url}
        options |= {"target": target, "compare": compare and keys, "overwrite": overwrite}
        options["earlier"] = _check_input(source, earlier)
        _finish(unalike.serve(source, out, **options, **settings), out)


@app.command()
def join(
    invite: Annotated[
        Path | None, Argument(metavar="INVITE", help="The coordinator's file. --from needs none.")
    ] = None,
    data: Annotated[str | None, Option(metavar="FILE", help="This site's rows.")] = None,
    earlier: Earlier = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Where its run is kept.")] = None,
    yes: Annotated[bool, Option("--yes", help="Agree to what will be sent.")] = False,
    check: Annotated[
        bool, Option("--check", help="Only check FILE. With --yes, tell the coordinator.")
    ] = False,
    policy: Annotated[Path | None, Option(metavar="TOML", help="This site's rules.")] = None,
    share_scores: Annotated[
        bool | None, Option(help="Let the coordinator see its test scores.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="Its private model, if the method allows.")
    ] = None,
    code: Annotated[
        list[Path] | None,
        Option(metavar="FILE.py", help="Your copy of a model's or a method's file."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="FILE's form, as in data.rename.CAD=disease."),
    ] = None,
    settings: Annotated[
        Path | None, Option(metavar="TOML", help="A file with such keys, under [data].")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Take part as one site."""

    def agrees(shown: dict[str, Any]) -> bool:
        print(printing.describe_disclosure(shown), file=sys.stderr)
        agreed = yes or shown.get("changes") == []
        return agreed or (sys.stdin.isatty() and typer.confirm("Send this?", err=True))

    with _training(out):
        options: dict[str, Any] = {"policy": policy, "share_scores": share_scores, "model": model}
        options |= {"code": code or [], "data": _data_keys("join", overrides, settings)}
        if data is None and earlier is None:
            raise InputError("Give this site's rows with --data.")
        options["earlier"] = earlier
        if check:
            from unalike.cli.checking import run_check

            return run_check(invite, data, yes, options)
        _finish(unalike.join(invite, data, out, yes=agrees, overwrite=overwrite, **options), out)


@app.command()
def status(directory: Directory, as_json: Json = False) -> None:
    """Say where a coordinator's run is, and whom it waits for."""
    _print(unalike.status(directory), as_json, printing.print_status)


@app.command()
def invite(directory: Directory, name: Name) -> None:
    """Invite one more site to a run."""
    print(printable(str(unalike.invite(directory, name))))


@app.command()
def revoke(directory: Directory, name: Name) -> None:
    """End a site's invite. The next update retrains without it."""
    unalike.revoke(directory, name)


@app.command()
def leave(directory: Annotated[Path, Argument(metavar="DIR", help="The site's run.")]) -> None:
    """Withdraw this site. The next update retrains without it."""
    if unalike.leave(directory):
        print("This site has left, and the coordinator knows. Its next update retrains without it.")
    else:
        print(
            "This site has left, and sends nothing more. No coordinator is up to be told: ask its "
            "operator to run `unalike revoke`, or run this again once it is up."
        )


@app.command()
def drop(directory: Directory, name: Name) -> None:
    """Stop waiting for a site, until it is back."""
    unalike.drop(directory, name)


def main() -> None:
    try:
        app(prog_name="unalike")
    except InputError as error:
        _fail(f"Error: {error}", 2)


def _settings(overrides: list[str] | None, sweeps: list[str] | None = None) -> dict[str, Any]:
    from unalike.config.reading import assignments, merged, swept

    return merged(assignments(overrides or []), swept(sweeps or []))


def _check_input(source: str | None, earlier: Path | None) -> Path | None:
    if source is None and earlier is None:
        raise InputError("Give INPUT, an experiment file or data; or for an update, --from.")
    return earlier


def _data_keys(
    command: str, overrides: list[str] | None, file: Path | None = None
) -> dict[str, Any]:
    from unalike.config.reading import merged, read_file

    settings = merged(read_file(file.expanduser()) if file else {}, _settings(overrides))
    form = settings.pop("data", {})
    if settings or not isinstance(form, dict):
        rest = "The coordinator sets the rest" if command == "join" else "Remove the rest"
        raise InputError(f"{command} takes only keys of [data], such as data.dates. {rest}.")
    return form


def _print(found: Any, as_json: bool, in_words: Callable[[Any], None]) -> None:
    if as_json:
        print(json.dumps(found, indent=1))
    else:
        in_words(found)


def _finish(results: dict[str, Any], directory: Path | None) -> None:
    from unalike.cli.results import print_results

    print_results(results)
    if directory is not None and (page := directory.expanduser() / "report.html").exists():
        print(printable(f"The report is {page}."))
    if (gate := results.get("gate")) and not gate["passed"]:
        reasons = " ".join(failure["text"] for failure in gate["failures"])
        _fail(f"The admission gate failed. {reasons}", 3)


@contextmanager
def _training(directory: Path | None) -> Iterator[None]:
    """Whatever stops a run from outside, say how to go on."""

    def hint() -> str:
        if directory is None or not os.path.exists(directory / "run.json"):  # noqa: PTH110
            return ""
        return f" Go on with: unalike resume {shlex.quote(str(directory))}"

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from unalike.engine.system import keep_freed_memory

        keep_freed_memory()
        yield
    except KeyboardInterrupt:
        _fail(f"Stopped.{hint()}", 1)
    except BrokenPipeError:
        raise
    except OSError as error:
        _fail(f"Error: {str(error).rstrip('.')}.{hint()}", 1)
    finally:
        signal.signal(signal.SIGTERM, before)


def _fail(message: str, status: int) -> NoReturn:
    print(printable(message), file=sys.stderr)
    sys.exit(status)
