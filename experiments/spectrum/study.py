"""Train, find the spectrum of public updates from the same start, and train again in its span.

    python -m experiments.spectrum.study experiments/spectrum/lstm-scratch.toml --out runs/scratch

The file holds the settings of `fedpriv simulate`, and a table [spectrum] with the sizes of the
analysis and of the retraining. The same command continues after an interruption.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import fedpriv
from fedpriv.analysis.spectrum import Sizes, analyze_spectrum
from fedpriv.analysis.subject import open_subject
from fedpriv.runs.config.layers import clean
from fedpriv.runs.config.settings import ONLY_FINAL_SCORES
from fedpriv.runs.config.toml_files import read_toml
from fedpriv.runs.output.progress import Display
from fedpriv.runs.store.documents import to_json
from fedpriv.runs.store.folder import RunFolder


def train(settings: dict[str, Any], out: Path) -> dict[str, Any]:
    """Return the summary of a run, making or continuing it if need be."""
    if not RunFolder(out).summary.exists():
        settings = settings | ONLY_FINAL_SCORES
        fedpriv.simulate(**settings, out=out, resume=out.exists())
    return dict(json.loads(RunFolder(out).summary.read_bytes()))


def find_spectrum(run: Path, study: dict[str, Any], running: dict[str, Any], out: Path) -> Any:
    """Return the spectrum at the start of a run."""
    if not (out / "basis.json").exists():
        out.mkdir(exist_ok=True)
        given = running | {"users_per_round": study["users_per_round"]}
        sizes = Sizes(study["updates"], study["components"], max(study["ranks"]))
        with Display(quiet=False) as display:
            subject = open_subject(RunFolder(run), given, 0, display, nonprivate=False)
            analyze_spectrum(subject, given, RunFolder(out), sizes, display)
    return json.loads((out / "spectrum.json").read_bytes())


def main() -> None:
    """Write results.json, with a list of runs for each seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--workers", type=int)
    arguments, results, began = parser.parse_args(), [], time.monotonic()
    document = read_toml(arguments.config)
    study, settings = document.pop("spectrum"), clean(document, arguments.config.parent)
    for seed in range(study["seeds"]):
        out, running = arguments.out / f"seed-{seed}", {"seed": seed, "workers": arguments.workers}
        runs = {"all directions": train(settings | running, out / "full")}
        spectrum = find_spectrum(out / "full", study, running, out / "spectrum")
        for noise in study["basis_noise"]:
            for rank in study["ranks"]:
                basis = {"basis": out / "spectrum", "basis_rank": rank, "basis_noise": noise}
                name = f"rank {rank}, {noise} noise"
                runs[name] = train(settings | running | basis, out / f"rank-{rank}-{noise}")
        results.append({"spectrum": spectrum, "runs": runs})
        print(f"Seed {seed}: slope {spectrum['slope']:.2f}, R² = {spectrum['r_squared']:.2f}")
        for name, run in runs.items():
            print(
                f"  {name}: ε = {run['epsilon']:.3f}, {run['initial_metrics']} → {run['metrics']}"
            )
    (arguments.out / "results.json").write_text(to_json(results, indent=2))
    print(f"{time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
