"""The commands for real sites."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from unalike.cli.options import Directory, Json, Out, Overrides, Overwrite, Target
from unalike.cli.outcome import show, training
from unalike.core.errors import InputError, listed, printable

app = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="NAME", help="The site.")]


@app.command()
def serve(
    source: Annotated[
        str, typer.Argument(metavar="INPUT", help="An experiment file. Its data.source is ignored.")
    ],
    out: Out,
    clients: Annotated[str, typer.Option(metavar="A,B", help="The sites to invite.")],
    listen: Annotated[str, typer.Option(metavar="HOST:PORT")] = "127.0.0.1:8443",
    public_url: Annotated[
        str | None, typer.Option(metavar="URL", help="The address that the invites give.")
    ] = None,
    certificate: Annotated[
        Path | None, typer.Option(metavar="PEM", help="Your own, in place of one that is made.")
    ] = None,
    key: Annotated[Path | None, typer.Option(metavar="PEM", help="That certificate's key.")] = None,
    trust: Annotated[
        Path | None, typer.Option(metavar="PEM", help="The authority that sites are to trust.")
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Compare methods, and give each site its verdict.")
    ] = False,
    methods: Annotated[str | None, typer.Option(metavar="A,B", help="Those to compare.")] = None,
    target: Target = None,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
) -> None:
    """Coordinate real sites, over HTTPS."""
    with training(out):
        from unalike.api import sites
        from unalike.config.reading import assignments

        settings = assignments(overrides or [])
        keys = settings.pop("compare", {})
        if methods and not compare:
            raise InputError("--methods is for a comparison. Add --compare, or set method.name.")
        if not isinstance(keys, dict) or (keys and not compare):
            raise InputError("--set compare.KEY=VALUE is for a comparison, which --compare starts.")
        keys |= {"methods": [name.strip() for name in methods.split(",")]} if methods else {}
        own: dict[str, Any] = {"certificate": certificate, "key": key, "trust": trust}
        own |= {"clients": clients, "listen": listen, "public_url": public_url, "target": target}
        own |= {"compare": keys if compare else False, "overwrite": overwrite}
        show(sites.serve(source, out, **own, **settings), out)


@app.command()
def join(
    invite: Annotated[Path, typer.Argument(metavar="INVITE", help="The coordinator's file.")],
    data: Annotated[str, typer.Option(metavar="FILE", help="This site's rows.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where its run is kept.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Agree to what will be sent.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Read the data, say what would leave, and send nothing.")
    ] = False,
    policy: Annotated[Path | None, typer.Option(metavar="TOML", help="This site's rules.")] = None,
    share_scores: Annotated[
        bool, typer.Option("--share-scores", help="Let the coordinator see its test scores.")
    ] = False,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Its private model, if the method allows.")
    ] = None,
    code: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE.py", help="Your copy of a model's or a method's file."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="FILE's form, as in data.decimal=,"),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Take part as one site."""

    def agrees(shown: dict[str, Any]) -> bool:
        print(_disclosure(shown), file=sys.stderr)
        return yes or (sys.stdin.isatty() and typer.confirm("Send this?", err=True))

    with training(out):
        from unalike.api import sites
        from unalike.config.reading import assignments

        settings = assignments(overrides or [])
        form = settings.pop("data", {})
        if settings or not isinstance(form, dict):
            raise InputError("join takes only keys of [data]; the coordinator sets the rest.")
        own: dict[str, Any] = {"policy": policy, "share_scores": share_scores, "model": model}
        own |= {"code": code or [], "data": form, "overwrite": overwrite}
        found = sites.join(invite, data, out, yes=agrees, check=check, **own)
        if check:
            print(_disclosure(found) + "\nNothing was sent.")
        else:
            show(found, out)


@app.command()
def status(directory: Directory, as_json: Json = False) -> None:
    """Say where a coordinator's run is, and whom it waits for."""
    from unalike.api import admin

    found = admin.status(directory)
    if as_json:
        print(json.dumps(found, indent=1))
    else:
        _show_status(found)


@app.command()
def invite(directory: Directory, name: Name) -> None:
    """Invite one more site to a run."""
    from unalike.api import admin

    print(printable(str(admin.invite(directory, name))))


@app.command()
def revoke(directory: Directory, name: Name) -> None:
    """End a site's invite."""
    from unalike.api import admin

    admin.revoke(directory, name)


@app.command()
def drop(directory: Directory, name: Name) -> None:
    """Stop waiting for a site, until it is back."""
    from unalike.api import admin

    admin.drop(directory, name)


def _disclosure(shown: dict[str, Any]) -> str:
    rows = shown["rows"]
    lines = [
        f"{shown['site']} has {rows['train']:,} training, {rows['validation']:,} validation and "
        f"{rows['test']:,} test rows.",
        f"Its rows stay here. This will go to {shown['coordinator']}:",
        *(f"  - {line}" for line in shown["leaves"]),
    ]
    if shown["people"] != rows:
        lines[0] += f" The training rows are of {shown['people']['train']:,} people."
    if values := {name: own for name, own in shown["values"].items() if own}:
        lines.append(
            "Only these text values can leave, an input's only if another site has it too:"
        )
        lines += [f"  - {name}: {listed(own, 100)}" for name, own in values.items()]
    lines += [f"Note: {notice}" for notice in shown["notices"]]
    return "\n".join(map(printable, lines))


def _show_status(found: dict[str, Any]) -> None:
    from unalike.cli.text import print_table, say

    stage = "finished" if found["finished"] else found["stage"] or "starting"
    waiting = f" Waiting for {listed(found['waiting'])}." * bool(found["waiting"])
    say(f"Stage: {stage}" + f", round {found['round']}" * bool(found["round"]) + f".{waiting}")
    lines = [["site", "state", "in touch", "open tasks", "bytes up", "bytes down"]]
    for own in found["sites"]:
        figures = (f"{own[key]:,}" for key in ("tasks", "bytes_up", "bytes_down"))
        lines.append([own["name"], own["state"], "yes" if own["present"] else "no", *figures])
    print_table(lines, left={0, 1, 2})
