"""The run folder: what is in it, and who may write to it."""

import json
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors
from filelock import FileLock, Timeout

from fedpriv.accounting.ledger import Ledger
from fedpriv.durable import replace_file
from fedpriv.errors import InputError
from fedpriv.runs.store.documents import read_document, write_document
from fedpriv.runs.store.manifest import Manifest
from fedpriv.runs.store.records import read_records


def new_folder_name() -> str:
    """Return an unused path under ./runs, named after the time."""
    return str(Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}").absolute())


class RunFolder:
    """The files of one run. docs/run-folder.md describes them."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.manifest = self.path / "run.json"
        self.config = self.path / "config.toml"
        self.ledger = self.path / "ledger.jsonl"
        self.metrics = self.path / "metrics.jsonl"
        self.diagnostics = self.path / "nonprivate_diagnostics.jsonl"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.model = self.path / "model.safetensors"
        self.vocabulary = self.path / "vocabulary.txt"
        self.summary = self.path / "summary.json"
        self.plot = self.path / "curves.png"
        self.per_user_plot = self.path / "per_user.png"
        self.lock = self.path / ".run.lock"
        self.snapshots = self.path / "snapshots"
        self.tensorboard = self.path / "tensorboard"
        self.public_users = self.path / "public_users.npy"
        self.public_phase = self.path / "public"
        self.public_start = self.path / "public_start.safetensors"
        self.prompts = self.path / "prompts.txt"
        self.generated = self.path / "generated.jsonl"

    def snapshot(self, number: int) -> Path:
        """Return where the checkpoint of a round is kept for forks."""
        return self.snapshots / f"round-{number}.safetensors"

    def is_empty(self) -> bool:
        """Say whether the folder holds nothing but locks and unfinished writes."""
        scraps = (".lock", ".partial")
        return all(p.name[0] == "." and p.name.endswith(scraps) for p in self.path.iterdir())

    def require_unused(self) -> None:
        """Refuse a folder that holds anything."""
        if self.path.is_dir() and not self.is_empty():
            remedy = (
                "Continue its run with `resume`, or choose" if self.manifest.exists() else "Choose"
            )
            raise InputError(f"{self.path} already holds files. {remedy} another `out`.")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Create the folder if need be, and keep other processes from running in it."""
        lock = FileLock(self.lock, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another process is running in {self.path}; wait for it, or choose another `out`."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot use {self.path} as a folder: {error.strerror}. Choose another `out`."
            ) from None
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Claim an unused folder for work that cannot resume, and leave nothing if that stops."""
        self.require_unused()
        existed = self.path.exists()
        with self.claimed():
            try:
                yield
            except BaseException:
                self.discard(keep_folder=existed)
                raise

    def discard(self, *, keep_folder: bool) -> None:
        """Remove a run that was refused before it released anything."""
        if not keep_folder:
            shutil.rmtree(self.path)
            return
        for path in self.path.iterdir():
            path.unlink()

    def read_manifest(self) -> Manifest:
        """Return the run's description, refusing a folder that is no run or is too new."""
        if not self.manifest.is_file():
            raise InputError(
                f"{self.path} is not a run folder: it has no run.json. Give the folder that "
                "'fedpriv simulate' or 'fedpriv deploy run' wrote."
            )
        return read_document(self.manifest, Manifest, "Restore it from a copy.")

    def started_manifest(self) -> Manifest:
        """Return the description of a run that has a model."""
        manifest = self.read_manifest()
        if manifest.resolved is None:
            raise InputError(f"{self.path} has no model yet; continue the run with `resume`.")
        return manifest

    def write_manifest(self, manifest: Manifest) -> None:
        """Store the run's description, and once it is resolved, a configuration that repeats it."""
        if manifest.resolved is not None:
            replace_file(self.config, manifest.to_toml().encode(errors="replace"))
        write_document(self.manifest, manifest)

    def has_charged(self, run: str) -> bool:
        """Say whether the ledger holds a release of this run's own."""
        return self.ledger.exists() and any(charge.run == run for charge in Ledger(self.ledger))

    def logged_rounds(self) -> int:
        """Return how many different rounds the metrics list, but for public ones."""
        return len({line["round"] for line in read_records(self.metrics) if "epsilon" in line})

    def known_charges(self) -> int:
        """Return how many charges the other files vouch for. Read this before the ledger."""
        try:
            with safetensors.safe_open(self.checkpoint, "numpy") as file:
                charges = int(json.loads(file.metadata()["state"])["charges"])
        except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
            charges = 0  # a folder may be shared without its checkpoint
        return max(charges, self.logged_rounds())

    def existing_ledger(self, at_least: int = 0) -> Ledger:
        """Open the ledger, unless it is lost or lists less than the run has released."""
        if not self.ledger.is_file():
            raise InputError(
                f"{self.ledger} is missing, so the spent privacy is unknown; restore a copy."
            )
        return self.require_charges(Ledger(self.ledger), at_least)

    def require_charges(self, ledger: Ledger, at_least: int) -> Ledger:
        """Return this folder's open ledger, unless it lists less than that."""
        if len(ledger) < at_least:
            raise InputError(
                f"{self.ledger} lists {len(ledger)} releases, but the run has made at least "
                f"{at_least}. Restore the ledger from a copy."
            )
        return ledger
