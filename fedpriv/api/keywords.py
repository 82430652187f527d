"""The settings as typed keywords. docs/settings_table.py writes this file."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict

PathName = str | os.PathLike[str]
Phase = str | Mapping[str, Any]


class Dataset(Protocol):
    """A datasets.Dataset."""

    @property
    def column_names(self) -> Any:
        """The names of its columns."""


# fmt: off
class SettingKeywords(TypedDict, total=False):
    """None leaves a setting to the configuration file, the preset or its default."""

    data: PathName | Sequence[PathName] | Dataset | None
    user_column: str | int | None
    text_column: str | int | None
    format: Literal["csv", "unquoted", "json", "xml", "text"] | str | None
    encoding: str | None
    skip_broken: bool | None
    split: str | None
    dataset_config: str | None
    language: str | None
    tokens_per_user: int | None
    min_tokens: int | None
    vocabulary: PathName | None
    vocabulary_size: int | None
    vocabulary_epsilon: float | None
    head_words: bool | None
    eval_tokens: int | None
    held_out: float | None
    validation: float | None
    score_on: Literal["held-out", "validation"] | str | None
    personalize_epochs: int | None
    personalize_lr: float | None
    test_data: PathName | Sequence[PathName] | Dataset | None
    test_split: str | None
    allow_test_overlap: bool | None
    partition: str | None
    partitions: int | None
    image_column: str | int | None
    label_column: str | int | None
    classes: str | int | Sequence[str | int] | None
    image_size: str | int | None
    pixel_mean: float | Sequence[float] | None
    pixel_std: float | Sequence[float] | None
    preset: str | None
    model: PathName | None
    lora_rank: int | None
    network: Literal["logistic", "small-cnn", "cnn"] | str | None
    alphabet: str | None
    embedding_size: int | None
    state_size: int | None
    unroll: int | None
    input_scale: float | None
    initialization: Literal["pytorch", "short-memory", "bigram"] | str | None
    init: PathName | None
    init_round: int | None
    public_start: bool | None
    algorithm: Literal["fedavg", "fedsgd"] | str | None
    rounds: int | None
    users_per_round: float | None
    client_optimizer: str | Callable[..., Any] | None
    client_lr: float | None
    local_update: str | Callable[..., Any] | None
    update_transform: str | Callable[..., Any] | None
    batch_size: int | None
    local_epochs: int | None
    l2_penalty: float | None
    sampled_softmax: int | None
    fedsgd_data: Literal["all", "batch"] | str | None
    server_optimizer: str | Callable[..., Any] | None
    server_lr: float | None
    server_lr_decay: float | None
    server_momentum: float | None
    server_beta2: float | None
    server_floor: float | None
    eval_every: int | None
    snapshot_every: int | None
    public_data: PathName | Sequence[PathName] | None
    public_users: float | None
    public_rounds: int | None
    public_patience: int | None
    public_users_per_round: int | None
    public_server_lr: float | None
    public_weight: float | None
    final_public_weight: float | None
    basis: PathName | None
    basis_rank: int | None
    basis_noise: Literal["projected", "full"] | str | None
    dropout: float | None
    availability: float | None
    rounds_per_day: int | None
    noise_multiplier: float | None
    epsilon: float | None
    noise_std: float | None
    noise: Literal["float", "exact"] | str | None
    delta: float | None
    mechanism: str | None
    helper: bool | None
    bands: int | None
    min_separation: int | None
    max_participations: int | None
    clip_norm: float | None
    clipping: Literal["flat", "per-layer", "adaptive", "none"] | str | None
    clip_quantile: float | None
    clip_count_noise: float | None
    clip_every_batch: bool | None
    estimator: Literal["fixed", "clipped", "exact"] | str | None
    sampling: Literal["poisson", "fixed"] | str | None
    schedule: Phase | Sequence[Phase] | None
    accountant: Literal["auto", "moments", "rdp", "pld"] | str | None
    weight_cap: float | None
    users: int | None
    total_weight: float | None
    min_total_weight: float | None
    projected_users: int | None
    projected_users_per_round: float | None
    ledger: PathName | None
    ledger_cap: float | None
    workers: int | None
    ray_address: str | None
    device: Literal["cpu", "cuda"] | str | None
    backend: Literal["auto", "native", "bfloat16", "pytorch", "batched"] | str | None
    seed: int | None
    out: PathName | None
    resume: bool | None
    diagnostics: bool | None
    tensorboard: bool | None
    quiet: bool | None
