"""A site's rows: read from its own file, and encoded as the federation has agreed."""

from dataclasses import replace

import torch

from unalike.config.experiment import Experiment
from unalike.core.errors import InputError
from unalike.core.files import read_json, replace_file, write_json
from unalike.core.messages import Message
from unalike.data.encoding.encoding import Encoding
from unalike.data.prepare import SiteDataset, read_site
from unalike.data.prepared import PreparedData
from unalike.engine.storage.directory import RunDirectory
from unalike.engine.storage.state_store import file_content, read_file


def read_dataset(experiment: Experiment, name: str, given: object = None) -> SiteDataset:
    """`given` is the site's data where that came from Python, or its dataset if that is read."""
    if isinstance(given, SiteDataset):
        return given
    source, dtype = experiment.data.source, getattr(torch, experiment.train.dtype)
    if source is None and given is None:
        raise InputError("This site was given its data from Python. Pass it again as `source`.")
    return read_site(
        experiment.data, experiment.seed, name, source if given is None else given, dtype
    )


def adopt(directory: RunDirectory, rows: SiteDataset, encoding: Encoding, public: Message) -> None:
    mark = rows.prepared(encoding).fingerprint
    directory.wire.mkdir(exist_ok=True)
    replace_file(directory.wire / "public.safetensors", file_content(public))
    write_json(directory.wire / "encoding.json", {"encoding": encoding.to_json(), "data": mark})


def has_adopted(directory: RunDirectory) -> bool:
    return (directory.wire / "encoding.json").exists()


def prepare_adopted(directory: RunDirectory, given: object = None) -> PreparedData:
    """Its rows under the agreed encoding. `given` is as for `read_dataset`."""
    if not has_adopted(directory):
        raise InputError(
            f"{directory.path} holds no agreed encoding. If this site has taken part from another "
            "directory, go on there with `unalike resume`. If that is lost, ask for an invite "
            "under a new name."
        )
    given = read_dataset(directory.experiment(), directory.read_manifest()["site"]["name"], given)
    adopted = read_json(directory.wire / "encoding.json")
    data = given.prepared(Encoding.from_json(adopted["encoding"]))
    if data.fingerprint != adopted["data"]:
        raise InputError(
            f"The data changed since the site in {directory.path} joined. Put back what it had."
        )
    public = read_file(directory.wire / "public.safetensors").get("public", {}).get("x")
    return replace(data, rows=replace(data.rows, public=public))
