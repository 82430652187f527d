"""An audit: a run's noise measured, the canary attack on it, and the exposure of phrases."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedpriv.accounting.accountants import account, format_epsilon, is_private
from fedpriv.analysis import checks
from fedpriv.analysis.exposure import PhrasePlanter
from fedpriv.analysis.exposure_plot import plot_exposure
from fedpriv.analysis.membership import FEW_UNSEEN, MembershipAttack
from fedpriv.analysis.meter import Meter
from fedpriv.durable import replace_file
from fedpriv.privacy.release import Release
from fedpriv.runs.config.layers import overlay
from fedpriv.runs.config.settings import ONLY_FINAL_SCORES, Settings
from fedpriv.runs.engine.runtime import Runtime
from fedpriv.runs.engine.simulated import Simulation, workers_for
from fedpriv.runs.opening import open_run
from fedpriv.runs.output.progress import Display
from fedpriv.runs.output.summary import Run
from fedpriv.runs.store.documents import write_json
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.manifest import Manifest
from fedpriv.runs.tasks.family import Inputs
from fedpriv.runs.tasks.registry import family_of
from fedpriv.runs.train import train

FORMAT, VERSION = "fedpriv-audit", 1
_WITHOUT_PRIVACY = {
    "noise_multiplier": 0.0,
    "clipping": "none",
    "clip_every_batch": False,
    "schedule": [],
}


def audit(given: Mapping[str, Any], inputs: Inputs) -> dict[str, Any]:
    """Attack runs with these settings. They write no files; the findings go to any `out`."""
    running = Settings.from_flat(given).running
    given = {name: value for name, value in given.items() if name != "out"} | ONLY_FINAL_SCORES
    rng = np.random.default_rng(running.seed)
    workers = workers_for(running)
    with Display(running.quiet) as display, workers:

        def attacked(
            heading: str, runtime: Runtime, changes: Mapping[str, Any]
        ) -> tuple[Run, Manifest]:
            display.heading = heading
            with open_run(overlay(given, changes), own_task=inputs.has_task_object) as opened:
                run = train(opened, inputs, runtime, display)
            display.announce(f"{heading}: trained at ε = {format_epsilon(run.epsilon)}")
            return run, opened.manifest

        attack = MembershipAttack(Simulation(workers), rng)
        run, manifest = attacked("Canary users", attack, {})
        # A vocabulary or an earlier run never met the canaries, and its ε could hide a fault.
        own = list(run.ledger)[-run.summary["charged_rounds"] :]
        accountant = manifest.run_settings.privacy.accountant
        claim = account(Counter(charge.release.cost for charge in own), run.delta, accountant)
        facts: dict[str, Any] = {**vars(claim), "rounds": len(own), "exposure": {}}
        facts |= attack.findings(claim.epsilon, claim.delta)
        facts |= _verdict(facts, attack.meter, [charge.release for charge in own])
        if family_of(manifest).has_secret_phrases:
            if given.get("vocabulary") == "private" and "init" not in given:
                given["vocabulary"] = "public"  # so that both models know the same words
            planter = PhrasePlanter(Simulation(workers), int(rng.integers(2**63)))
            variants: dict[str, Any] = {"private": {}} if claim.epsilon < math.inf else {}
            for name, changes in (variants | {"non-private": _WITHOUT_PRIVACY}).items():
                model = attacked(f"Secret phrases, {name}", planter, changes)[0].model
                facts["exposure"][name] = planter.exposures(model)
    facts["notes"] = _notes(facts, attack.unseen, run.summary["parameters"])
    if running.out is not None:
        _store(RunFolder(running.out), facts)
    return facts | {"out": running.out}


def _verdict(attack: Mapping[str, Any], meter: Meter, charged: Sequence[Release]) -> dict[str, Any]:
    """Add the meter's tests to the attack's findings, and judge the claim by all of them."""
    claimed, faults = attack["epsilon"], list(attack["faults"])
    tests = meter.checks() if claimed < math.inf and meter.releases else {}
    faults += [name for name, test in tests.items() if not test.passed]
    if [release.cost for release in meter.releases] != [release.cost for release in charged]:
        faults.append("charges")
    verdict = "refuted" if faults else "consistent"
    return {
        "verdict": verdict if is_private(claimed) else "not private",
        "faults": faults,
        "checks": {name: vars(test) for name, test in tests.items()},
        "false_alarm_rate": checks.FALSE_ALARM_RATE,
        "power": checks.POWER,
    }


def _notes(facts: Mapping[str, Any], unseen: float, parameters: int) -> list[str]:
    notes = ["An audit can refute a guarantee, but never prove one."]
    if facts["verdict"] == "consistent" and facts["epsilon_lower_bound"] > facts["epsilon"]:
        notes.append(
            "The lower bound exceeds the claim, as chance can make it do in 1 audit of 20. "
            "If it does so again, please report it."
        )
    if unseen > FEW_UNSEEN:
        notes.append(
            f"About {unseen:.0%} of the canaries never took part; more rounds would show more."
        )
    if parameters < 2000:
        notes.append(
            "The model is so small that the canaries mask each other, which weakens the attack."
        )
    if facts["exposure"]:
        notes.append("ε covers a phrase that one user holds, not one that many share.")
    return [*notes, "These findings are NOT PRIVATE for the users of the data."]


def _store(folder: RunFolder, facts: Mapping[str, Any]) -> None:
    folder.path.mkdir(parents=True, exist_ok=True)
    write_json(folder.path / "audit.json", {"format": FORMAT, "version": VERSION, **facts})
    if facts["exposure"]:
        claim = f"ε = {format_epsilon(facts['epsilon'])}"
        replace_file(folder.path / "exposure.png", plot_exposure(facts["exposure"], claim))
