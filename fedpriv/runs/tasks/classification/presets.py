"""Named settings for classifying images and for predicting the next character."""

from typing import Any

# A small CNN that learns from a few hundred users under noise, in a few minutes. Tuned at ε = 8
# on MNIST by writer, and scored on writers split off from the training set, never the test writers.
IMAGES: dict[str, Any] = {
    "network": "small-cnn",
    "rounds": 150,
    "client_lr": 0.05,
    "batch_size": 32,
    "clip_norm": 0.1,
    "clip_every_batch": False,
    "server_optimizer": "momentum",
    "server_lr": 1.5,
    "server_momentum": 0.7,
    "server_lr_decay": 0.5,
}

# A small LSTM that learns from a thousand users under noise, in a few minutes. Tuned at ε = 8 on
# Chit-Chat.
CHARACTERS: dict[str, Any] = {
    "embedding_size": 16,
    "state_size": 64,
    "unroll": 40,
    "tokens_per_user": 640,
    "rounds": 100,
    "client_lr": 1.0,
    "batch_size": 8,
    "clip_norm": 0.25,
    "clip_every_batch": False,
    "server_optimizer": "adam",
    "server_lr": 0.05,
    "server_momentum": 0.6,
    "server_lr_decay": 0.5,
}
