"""`fedpriv analyze spectrum`: in how many directions updates lie (Li et al. 2022)."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedpriv.analysis.singular import fit_power_law, top_components, write_directions
from fedpriv.analysis.spectrum_plot import plot_spectrum
from fedpriv.analysis.subject import Subject
from fedpriv.durable import replace_file
from fedpriv.errors import InputError
from fedpriv.federation.state import ServerState
from fedpriv.privacy.clipping import Update
from fedpriv.runs.config.algorithm import server_optimizer_of
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.engine.simulated import workers_for
from fedpriv.runs.output.progress import Display
from fedpriv.runs.public.cohorts import PublicCohorts
from fedpriv.runs.store.basis import DIRECTIONS, Provenance, store_provenance
from fedpriv.runs.store.documents import write_json
from fedpriv.runs.store.folder import RunFolder
from fedpriv.training.layout import Layout
from fedpriv.training.parameters import to_arrays

FORMAT, VERSION = "fedpriv-spectrum", 1


class Sizes(NamedTuple):
    """How many updates to collect, singular values to find, and directions to keep."""

    updates: int
    components: int
    rank: int


def analyze_spectrum(
    subject: Subject,
    given: Mapping[str, Any],
    folder: RunFolder,
    sizes: Sizes,
    display: Display,
) -> dict[str, Any]:
    """Write the spectrum and the basis."""
    count, components, rank = sizes
    settings = subject.settings.changed(seed=given.get("seed"))
    layout, rng = Layout.of(to_arrays(subject.model)), np.random.default_rng(settings.running.seed)
    parameters, scratch = sum(layout.sizes), folder.path / ".updates.partial"
    _require_space(folder.path, 4 * parameters * (count + rank))
    size = given.get("users_per_round", settings.public.public_users_per_round)
    try:
        display.stage("Connecting")
        with workers_for(settings.running) as workers:
            cohorts = PublicCohorts(
                subject.users.everyone(), subject.model, settings, size, workers
            )
            progress, averages = display.counted("Update"), _walk(subject, settings, cohorts, rng)
            scratch.touch(0o600)
            with scratch.open("wb") as file:
                for number in range(1, count + 1):
                    file.write(next(averages).astype(np.float32).data)
                    progress(number, count)
        display.stage("Finding the directions")
        updates: NDArray[np.float32] = np.memmap(scratch, np.float32, "r", 0, (count, parameters))
        values, left = top_components(updates, components)
        if len(values) == 0:
            raise InputError("Every update is zero or not finite; check the run and the data.")
        shape = (min(rank, len(values)), parameters)
        directions = np.lib.format.open_memmap(folder.path / DIRECTIONS, "w+", np.float32, shape)
        write_directions(updates, values, left, directions)
        directions.flush()
    finally:
        scratch.unlink(missing_ok=True)
    fit = (
        fit_power_law(values)
        if len(values) > 1
        else dict.fromkeys(("slope", "intercept", "r_squared"))
    )
    facts = {
        "singular_values": values.tolist(),
        **fit,
        "updates": count,
        "users_per_round": cohorts.size,
        "parameters": parameters,
        "rank": shape[0],
        "nonprivate": subject.nonprivate,
        "releases": len(subject.ledger),
        "notes": _notes(subject),
    }
    _store(folder, subject, layout, facts)
    return facts | {"out": str(folder.path)}


def _walk(
    subject: Subject, settings: Settings, cohorts: PublicCohorts, rng: np.random.Generator
) -> Iterator[Update]:
    """Train on as the run would, with noise as large, and yield each average before its noise."""
    rate = settings.public.public_server_lr if subject.manifest.pretraining else None
    optimizer = server_optimizer_of(settings.training, rate)
    state = ServerState(arrays=to_arrays(subject.model))
    while True:
        average = cohorts.average(state)
        yield average
        noise = subject.noise_std * rng.standard_normal(average.size, np.float32)
        state = cohorts.stepped(state, average + noise, optimizer)


def _require_space(path: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(path).free):
        raise InputError(
            f"The updates and the basis need {needed / 1e9:.1f} GB in {path}, which has "
            f"{free / 1e9:.1f} GB free. Lower `updates` or `rank`, or choose another `out`."
        )


def _notes(subject: Subject) -> list[str]:
    if subject.nonprivate:
        return [*subject.notes, "A run that uses this basis has ε = ∞."]
    if releases := len(subject.ledger):
        return [
            *subject.notes,
            f"The model comes from {releases} private releases, and a run that uses this basis "
            "takes them on. A basis from --round 0 is free of the run's own.",
        ]
    return subject.notes


def _store(folder: RunFolder, subject: Subject, layout: Layout, facts: Mapping[str, Any]) -> None:
    write_json(folder.path / "spectrum.json", {"format": FORMAT, "version": VERSION, **facts})
    replace_file(folder.path / "spectrum.png", plot_spectrum(facts))
    provenance = Provenance(
        run=str(subject.folder.path.absolute()),
        shapes=list(layout.shapes.items()),
        charges=len(subject.ledger),
        counted=subject.manifest.counted,
        caveats=subject.manifest.caveats,
    )
    store_provenance(folder, provenance, subject.ledger, subject.public)
