"""The studies of public data (after Bu et al. 2024), on the default corpus.

    python -m experiments.public.study --other-text wiki.parquet --transfer irc.parquet --out runs/p

It takes about an hour of one core, and the same command continues after an interruption.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fedpriv
from fedpriv.analysis.curvature import analyze_curvature
from fedpriv.analysis.subject import open_subject
from fedpriv.data.holdout import user_key
from fedpriv.data.origin import ReadOptions
from fedpriv.data.prepare import prepare
from fedpriv.data.sources import read_chitchat
from fedpriv.reports.report import View
from fedpriv.runs.config.layers import gather
from fedpriv.runs.opening import open_run
from fedpriv.runs.output.progress import Display
from fedpriv.runs.public.pretraining import pretrain
from fedpriv.runs.store.documents import to_json
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.tasks.defaults import complete
from fedpriv.runs.tasks.text.data import held_out_scorer
from fedpriv.runs.tasks.text.models import Lstm
from fedpriv.sweeps.folder import SweepFolder
from fedpriv.sweeps.opening import open_sweep
from fedpriv.sweeps.plan import read_plan
from fedpriv.sweeps.running import run_sweep

Runs = dict[str, list[RunFolder]]  # by variant, one for each seed
_SEEDS, _WORDS, _SNAPSHOTS = 3, 320, (0, 10, 50, 100)


def compare(name: str, out: Path, flags: dict[str, Any]) -> Runs:
    """Run one of this folder's comparisons."""
    asked, transient = read_plan(Path(__file__).with_name(f"{name}.toml"), flags)
    with open_sweep(asked, folder := SweepFolder(out / name), resume=False) as plan:
        report = run_sweep(plan, folder, transient, View())
    return {one.variant: [run.folder for run in one.runs.values()] for one in report.series}


def public_only(public: dict[str, Any], out: Path, flags: dict[str, Any]) -> Iterator[RunFolder]:
    """Pretrain to a plateau, or for as many updates as the other runs make."""
    for seed in range(_SEEDS):
        given = {"public_rounds": 400, "public_patience": 3, "eval_every": 400, "seed": seed}
        yield _pretrained(RunFolder(f"{out}-{seed}"), public | flags | given)


def first_words(out: Path, flags: dict[str, Any]) -> Iterator[RunFolder]:
    """Make a tenth of the users public, but with no more words than a private user trains on."""
    words: Counter[object] = Counter()
    out.mkdir(exist_ok=True)
    with (out / "public.jsonl").open("w") as file:
        for user, text in read_chitchat(Counter()):
            kept = str(text).split()[: max(_WORDS - words[user], 0)]
            words[user] += len(kept)
            if kept and user_key(str(user)) > 0.9 * 2**64:
                print(json.dumps({"user": user, "text": " ".join(kept)}), file=file)
    for seed in range(_SEEDS):
        # The settings of the 1% share, which has about as many words.
        first = {"data": out / "public.jsonl", "public_rounds": 32, "seed": seed}
        start = _pretrained(RunFolder(out / f"public-{seed}"), first | flags)
        folder = RunFolder(out / f"private-{seed}")
        settings: dict[str, Any] = flags | {
            "public_users": 0.1,
            "rounds": 92,
            "server_lr": 0.01,
            "seed": seed,
        }
        settings |= {"epsilon": 8, "delta": 4e-4, "users_per_round": 120, "eval_every": 92}
        fedpriv.simulate(**settings, init=start.path, out=folder.path, resume=folder.path.exists())
        yield folder


def _pretrained(folder: RunFolder, given: dict[str, Any]) -> RunFolder:
    if not folder.summary.exists():
        given = given | {"out": folder.path, "resume": folder.path.exists()}
        with open_run(gather(None, given), pretraining=True) as run:
            pretrain(run)
    return folder


def curvature(folder: RunFolder, number: int, cache: Path) -> Any:
    """Measure a snapshot on the run's public users."""
    if not cache.exists():
        with Display(quiet=True) as display:
            subject = open_subject(folder, {}, number, display, nonprivate=False)
            cache.write_text(to_json(analyze_curvature(subject, {}, 200, 0, display)))
    return json.loads(cache.read_bytes())


def scores(folder: RunFolder, transfer: Path) -> dict[str, Any]:
    """Return a run's summary, with its scores on a corpus that no run trains on."""
    loaded = Lstm(folder.read_manifest().run_settings).load(folder)
    model, encoder = loaded.network, loaded.encoder
    store = prepare([transfer], ReadOptions(), encoder)
    score = held_out_scorer(store, complete({}))
    return {**json.loads(folder.summary.read_bytes()), "transfer": score and score(model)}


def main() -> None:
    """Write results.json."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--other-text", "--transfer", "--out"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    out, flags = arguments.out, {"workers": arguments.workers}
    other = {"public_data": arguments.other_text}
    studies = {name: compare(name, out, flags) for name in ("shares", "cohort", "switch", "mixing")}
    studies["shares"] |= compare("other-text", out, flags | other)
    studies["control"] = {"first words": list(first_words(out / "first-words", flags))}
    sides = {f"{share}%": {"public_users": share / 100} for share in (1, 10, 30, 85)}
    studies["public only"] = {
        name: list(public_only(public, out / "public-only" / name.strip("%"), flags))
        for name, public in (sides | {"other text": other}).items()
    }
    results: dict[str, Any] = {
        study: {
            name: [scores(run, arguments.transfer) for run in each] for name, each in runs.items()
        }
        for study, runs in studies.items()
    }
    results["curvature"] = {
        number: curvature(studies["cohort"]["120"][0], number, out / f"curvature-{number}.json")
        for number in _SNAPSHOTS
    }
    (out / "results.json").write_text(to_json(results, indent=2))


if __name__ == "__main__":
    main()
