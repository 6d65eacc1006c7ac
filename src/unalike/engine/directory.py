"""The run directory: what it holds, who may write to it, and whether it may be resumed."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout

from unalike.core.errors import InputError
from unalike.engine.files import read_json, replace_file, write_json
from unalike.experiment.reading import experiment_from, read_file
from unalike.experiment.schema import Experiment

FORMAT = 1


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.manifest = self.path / "run.json"
        self.settings = self.path / "experiment.toml"
        self.results = self.path / "results.json"
        self.rounds = self.path / "rounds.jsonl"
        self.trials = self.path / "trials.jsonl"
        self.splits = self.path / "splits.jsonl"
        self.baselines = self.path / "baselines"
        self.models = self.path / "models"
        self.index = self.models / "index.json"
        self.work = self.path / "checkpoints"

    @property
    def _contents(self) -> list[Path]:
        """What a run writes beside its manifest, results first."""
        logs = [self.rounds, self.trials, self.splits, self.baselines]
        return [self.results, self.settings, *logs, self.models, self.work]

    def check_free(self, overwrite: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. Give --out a directory.")
        if self.manifest.exists():
            if not overwrite:
                raise InputError(
                    f"{self.path} holds a run. Go on with `unalike resume`, choose another --out, "
                    "or pass --overwrite."
                )
            self.read_manifest()
        elif taken := [path.name for path in self._contents if path.exists()]:
            raise InputError(
                f"{self.path} holds {taken[0]}, which a run would replace. Choose another --out."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # The wait lets the workers of a run that was just killed end too.
            lock = FileLock(self.path / ".lock").acquire(timeout=1)
        except Timeout:
            raise InputError(f"{self.path} is in use by another run. Wait, or stop it.") from None
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}. Choose another directory.") from None
        with lock:
            yield

    def start(self, experiment: Experiment, fingerprints: Mapping[str, str]) -> None:
        """Clear away an earlier run. The manifest's arrival is what starts the new one."""
        if self.manifest.exists():
            # Should this be cut short, what remains is still ours to overwrite, and not to resume.
            write_json(self.manifest, {"format": FORMAT, "kind": "cleared"})
        for path in self._contents:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        manifest = {"format": FORMAT, "kind": "run", "experiment": experiment.plain()}
        write_json(self.manifest, manifest | {"fingerprints": dict(fingerprints)})

    def write_settings(self, experiment: Experiment) -> None:
        replace_file(self.settings, tomli_w.dumps(experiment.plain()).encode())

    def read_manifest(self) -> dict[str, Any]:
        if not self.manifest.is_file():
            raise InputError(f"{self.path} holds no run. Give the --out directory of one.")
        manifest = read_json(self.manifest)
        if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
            raise InputError(f"{self.manifest} is not unalike's. Choose another directory.")
        if manifest["format"] > FORMAT:
            raise InputError(f"{self.path} was written by a later unalike. Upgrade to open it.")
        return manifest

    def experiment(self) -> Experiment:
        """The settings that the run started with."""
        manifest = self.read_manifest()
        if manifest["kind"] != "run":
            raise InputError(f"{self.path} holds no whole run. Run again with --overwrite.")
        return experiment_from(manifest["experiment"])

    def check_unchanged(self, fingerprints: Mapping[str, str]) -> None:
        if (
            self.settings.exists()
            and experiment_from(read_file(self.settings)) != self.experiment()
        ):
            raise InputError(
                f"{self.settings} has changed since the run started. Undo the change, or run it "
                "into a new directory."
            )
        for what, before in self.read_manifest()["fingerprints"].items():
            if fingerprints.get(what) != before:
                raise InputError(
                    f"The {what} changed since the run in {self.path} started. Put back what it "
                    "had, or run into a new directory."
                )

    def tidy(self) -> None:
        """Drop what only an unfinished run needs."""
        shutil.rmtree(self.work, ignore_errors=True)
        for folder in (self.path, self.models):
            for draft in folder.glob(".*.part"):
                draft.unlink()
