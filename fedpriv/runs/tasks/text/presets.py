"""Named settings for the next-word model."""

from typing import Any

# McMahan et al. (2018). Its 5,000 users a round need a population like the paper's.
PAPER = {
    "vocabulary_size": 10_000,
    "embedding_size": 96,
    "state_size": 256,
    "tokens_per_user": 1600,
    "min_tokens": 1600,
    "weight_cap": 1600,
    "rounds": 5000,
    "users_per_round": 5000,
    "client_lr": 6.0,
    "batch_size": 8,
    "fedsgd_data": "batch",
    "eval_every": 20,
    "clip_norm": 15.0,
    "noise_multiplier": 1.0,
    "delta": 1e-9,
}

# A small model that learns from a thousand users in a minute or two. With unit-length embeddings
# and plain averaging it would only guess the most frequent word; scaled inputs, the initialisation
# and momentum fix that. Tuned on a part of Chit-Chat's training users, never the held-out ones.
QUICK = {
    "vocabulary_size": 1000,
    "embedding_size": 32,
    "state_size": 64,
    "input_scale": 12.0,
    "initialization": "short-memory",
    "tokens_per_user": 320,
    "rounds": 100,
    "batch_size": 16,
    "server_optimizer": "adam",
    "server_lr_decay": 0.5,
    "server_momentum": 0.6,
}
# What seven trials each found for it, by algorithm and by whether there is noise.
# All four searches started from the first line's values.
QUICK_TUNED: dict[tuple[str, bool], dict[str, Any]] = {
    ("fedavg", True): {"client_lr": 0.3, "server_lr": 0.02, "clip_norm": 0.25},
    ("fedsgd", True): {"client_lr": 2.7, "server_lr": 0.02, "clip_norm": 0.0833},
    ("fedavg", False): {"client_lr": 0.3, "server_lr": 0.04, "clip_norm": 0.25},
    ("fedsgd", False): {"client_lr": 2.7, "server_lr": 0.04, "clip_norm": 0.25},
}
# What a default comparison changes. The batch is the paper's 80 words, and FedAvg takes up to
# twelve local steps where it would take two.
QUICK_COMPARISON: dict[str, Any] = {"tokens_per_user": 960, "batch_size": 8}
# The values of its variants, with noise and without, from eleven trials each on validation users.
# Both kinds of FedSGD were searched, and came out alike.
QUICK_COMPARISON_TUNED: dict[tuple[str, bool], dict[str, Any]] = {
    ("fedavg", True): {"client_lr": 0.9, "server_lr": 0.02, "clip_norm": 2.25},
    ("fedsgd", True): {"client_lr": 2.7, "server_lr": 0.02, "clip_norm": 0.0833},
    ("fedavg", False): {"client_lr": 0.3, "server_lr": 0.04, "clip_norm": 2.25},
    ("fedsgd", False): {"client_lr": 2.7, "server_lr": 0.04, "clip_norm": 0.0833},
}
# The server's rate after public rounds. The more a model knows, the more the noise can spoil.
QUICK_AFTER_PUBLIC = {"own users": 0.003, "other": 0.007}
# Correlated noise is large in each round and cancels over several, which suits momentum, not Adam.
QUICK_CORRELATED = {"server_optimizer": "momentum", "server_lr": 4.0, "clip_norm": 0.25}
QUICK_CORRELATED_AFTER_PUBLIC = {"server_lr": 0.7, "public_server_lr": 4.0}

# Learning from a teacher's text. Nothing is noised, so many small steps on plain gradients do best.
QUICK_DISTILLING = {
    "algorithm": "fedsgd",
    "tokens_per_user": 320,
    "public_users_per_round": 8,
    "client_lr": 2.7,
    "clip_norm": 0.0833,
    "server_optimizer": "adam",
    "public_server_lr": 0.02,
    "server_lr_decay": 0.5,
    "server_momentum": 0.6,
    "held_out": 0.05,
    "eval_tokens": 20_000,
    "eval_every": 100,
}

# What beats a private table of word pairs on a thousand users. Most of the gain is the bigram
# start's, whose codes need the wider embedding. Tuned as `QUICK` was.
ACCURATE = {
    "vocabulary_size": 1000,
    "embedding_size": 96,
    "state_size": 64,
    "input_scale": 4.0,
    "initialization": "bigram",
    "rounds": 150,
    "eval_every": 25,
    "batch_size": 16,
    "clip_norm": 0.25,
    "server_optimizer": "momentum",
    "server_lr_decay": 0.3,
    "server_momentum": 0.6,
    "public_server_lr": 3.0,
}
ACCURATE_CLIENT_LR = {"fedavg": 0.1, "fedsgd": 1.0}
# Its server's best rate is about in proportion to ε, since a lower ε brings more noise.
ACCURATE_LR_PER_EPSILON = {"untrained": 0.18, "after public": 0.07}
ACCURATE_LARGEST_EPSILON = 8.0  # the rate grows no further, and is that for noise given otherwise
# Whoever asks for banded noise wants accuracy more than a short run.
FOR_MECHANISM = {"banded": "accurate"}

# A pretrained model, for a few minutes on a CPU. Adam's step does not depend on the gradient's
# scale, and every update is clipped, so the same values suit different models.
FINE_TUNE = {
    "algorithm": "fedsgd",
    "unroll": 32,
    "tokens_per_user": 64,
    "eval_tokens": 4000,
    "rounds": 15,
    "users_per_round": 30,
    "client_lr": 1.0,
    "clip_norm": 0.1,
    "server_optimizer": "adam",
    "server_lr": 3e-3,
    "server_momentum": 0.5,
    "eval_every": 5,
}
WHOLE_MODEL_SERVER_LR = 5e-5  # the rate above is for LoRA's adapters
