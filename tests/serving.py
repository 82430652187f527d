"""One round through the server, for tests of the populations."""

from types import SimpleNamespace

import fedpriv
from fedpriv.federation.secret_store import SecretStore
from fedpriv.federation.server import Server
from fedpriv.privacy.clipping import Clipping
from fedpriv.privacy.estimators import choose_estimator
from fedpriv.privacy.mechanism import Candidates, Secrets
from fedpriv.privacy.parameters import round_parameters
from fedpriv.privacy.poisson import PoissonSampling
from fedpriv.privacy.round import Round


def serve_round(population, grid, arrays, *, users, mechanism=None, weight_cap=None, **choices):
    """Return the model after a round of plain averaging, the next clip norm and the ledger."""
    choices = {"users_per_round": users, "noise_multiplier": 0, "seed": None} | choices
    floor = choices.pop("min_total_weight", None)
    parameters = round_parameters(
        users=users,
        clipping=Clipping(choices.pop("clip_norm", 1.0), choices.pop("clipping", "flat")),
        estimator=choose_estimator(choices.pop("estimator", "fixed"), users, floor),
        clip_quantile=0.5,
        clip_count_noise=choices.pop("clip_count_noise", None),
        sampling="poisson",
        **choices,
    )
    ledger = fedpriv.Ledger()
    server = Server(
        mechanism=mechanism or PoissonSampling(),
        population=population,
        users_per_round=choices["users_per_round"],
        weight_cap=weight_cap,
        charge=ledger.charge,
        secrets=SecretStore(Secrets(id="m")),
    )
    opened, replies = server.start_round(parameters, 1, arrays, grid)
    change = opened.layout.split(server.close_round(opened, replies))
    return SimpleNamespace(
        arrays={name: arrays[name] + change[name] for name in arrays},
        clip_norm=opened.round.next_parameters.clipping.clip_norm,
        ledger=ledger,
    )


def open_round(parameters, charge, users, sizes):
    """Return a sampled round among so many users."""
    candidates = Candidates(count=users, users_per_round=users * parameters.sampling_rate)
    return Round(PoissonSampling(), parameters, charge, candidates, sizes, Secrets(id=""))
