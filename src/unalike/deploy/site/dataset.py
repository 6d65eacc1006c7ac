"""A site's rows: as it reads them, and under the encoding that it has adopted."""

from dataclasses import replace

import torch

from unalike.config.experiment import Experiment
from unalike.core.errors import InputError
from unalike.core.files import read_json, replace_file, write_json
from unalike.core.messages import Message
from unalike.data.encoding.encoding import Encoding
from unalike.data.prepare import SiteDataset, read_site
from unalike.data.prepared import PreparedData
from unalike.data.splitting.history import RowHistory
from unalike.engine.storage.directory import RunDirectory
from unalike.engine.storage.state_store import file_content, read_file


def read_dataset(experiment: Experiment, name: str, given: object = None) -> SiteDataset:
    """`given` is the site's data where that came from Python, or its dataset if that is read."""
    if isinstance(given, SiteDataset):
        return given
    if (source := experiment.data.source if given is None else given) is None:
        raise InputError("This site was given its data from Python. Pass it again as `source`.")
    dtype = getattr(torch, experiment.train.dtype)
    dataset = read_site(experiment.data, experiment.seed, name, source, dtype)
    if experiment.compare.external and experiment.uplink.secure:
        return dataset.without_masks()
    return dataset


def write_adopted(
    directory: RunDirectory, rows: SiteDataset, encoding: Encoding, public: Message
) -> None:
    mark = rows.prepared(encoding).fingerprint
    if rows.history:
        rows.history.write(directory.history)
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
    given = given.following(RowHistory.find(directory.earlier_history))
    data = given.prepared(Encoding.from_json(adopted["encoding"]))
    if data.fingerprint != adopted["data"]:
        raise InputError(
            f"The data changed since the site in {directory.path} joined. Put back what it had."
        )
    public = read_file(directory.wire / "public.safetensors").get("public", {}).get("x")
    exposed = bool(directory.experiment().compare.external)
    return replace(data, rows=replace(data.rows, public=public, exposed=exposed))
