"""Every setting of a run. Flags, TOML keys and `simulate`'s keywords all come from here."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from fedpriv.runs.config.schedule import Phase


def _setting(group: str, default: Any, description: str, **limits: Any) -> Any:
    return Field(default, title=group, description=description, **limits)


Count = Annotated[int, Field(ge=1)]
Column = Annotated[str, Field(coerce_numbers_to_str=True)]
Positive = Annotated[float, Field(gt=0)]


class Settings(BaseModel):
    """The defaults here are those for your own Task; the presets adapt them to the LSTM."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    data: list[str] = _setting(
        "Data",
        [],
        "A file, folder, glob or Hugging Face data set; may be repeated. Default: Chit-Chat.",
    )
    user_column: Column | None = _setting(
        "Data", None, "The column of user ids; without a header, its number. Default: detected."
    )
    text_column: Column | None = _setting(
        "Data", None, "The column of text; without a header, its number. Default: detected."
    )
    format: Literal["csv", "unquoted", "json", "xml", "text"] | None = _setting(
        "Data", None, "How to read text files; text is one user a file. Default: detected."
    )
    encoding: str | None = _setting(
        "Data", None, "The encoding of files that are not Unicode. Default: cp1252, with a warning."
    )
    skip_broken: bool = _setting(
        "Data", False, "Leave out lines that cannot be read, and say how many, instead of stopping."
    )
    split: str | None = _setting("Data", None, "A Hugging Face data set's split. Default: train.")
    dataset_config: str | None = _setting("Data", None, "A Hugging Face data set's configuration.")
    language: str = _setting("Data", "en", "The text's language, as a code that wordfreq knows.")
    tokens_per_user: Count = _setting(
        "Data", 1600, "Each user trains on their first so many words."
    )
    min_tokens: Count = _setting("Data", 1, "Users with fewer words are left out.")
    vocabulary: str = _setting(
        "Data", "public", "'public', 'private', or a file with one word a line."
    )
    vocabulary_size: Count | None = _setting(
        "Data", None, "How many words to keep. Default: the preset's, or all of a file's."
    )
    vocabulary_epsilon: Positive | None = _setting(
        "Data",
        None,
        "A private vocabulary's own cost. Default: a quarter of epsilon, or 1.",
        ge=0.001,
        le=1000,
    )
    held_out: float = _setting(
        "Data", 0.15, "The fraction of users kept for evaluation, unprotected.", ge=0, lt=1
    )
    validation: float = _setting(
        "Data", 0.0, "A further fraction of users kept for tuning, unprotected.", ge=0, lt=1
    )
    score_on: Literal["held-out", "validation"] = _setting(
        "Data", "held-out", "Which of those two groups to evaluate on."
    )
    head_words: bool = _setting(
        "Data", False, "Also count the most frequent words among the top 10 predictions."
    )
    eval_tokens: Count = _setting("Data", 75_000, "About how many held-out words to evaluate on.")

    preset: Literal["quick", "paper", "fine-tune"] | None = _setting(
        "Model", None, "Default: quick, or fine-tune for a Hugging Face model."
    )
    task: str | None = _setting("Model", None, "Your own Task, as module:name or file.py:name.")
    model: str | None = _setting(
        "Model", None, "A Hugging Face causal language model's id or folder. Default: the LSTM."
    )
    lora_rank: Count | None = _setting(
        "Model", None, "Train LoRA adapters of this rank. Default: the whole Hugging Face model."
    )
    init: str | None = _setting(
        "Model", None, "A run folder whose model to start from; its releases count here too."
    )
    init_round: Count | None = _setting(
        "Model", None, "Fork from that run's snapshot of this round. Default: its latest model."
    )
    embedding_size: Count = _setting("Model", 96, "Dimensions of the tied word embedding.")
    state_size: Count = _setting("Model", 256, "Dimensions of the LSTM's state.")
    unroll: Count = _setting("Model", 10, "Words in a training sequence.")
    input_scale: Positive = _setting("Model", 1.0, "Factor on the embeddings that enter the LSTM.")
    initialization: Literal["pytorch", "short-memory"] = _setting(
        "Model", "pytorch", "short-memory starts near a bigram model, and learns in fewer rounds."
    )

    algorithm: Literal["fedavg", "fedsgd"] = _setting(
        "Training", "fedavg", "Local epochs of SGD, or a single local step."
    )
    rounds: Count = _setting("Training", 100, "Rounds of training.", le=10**8)
    users_per_round: Positive | None = _setting(
        "Training", None, "The expected cohort. Default: 11% of the users, at most 200."
    )
    client_lr: float = _setting("Training", 0.1, "The users' learning rate.", ge=0)
    batch_size: Count = _setting("Training", 32, "Examples, or sequences, in a local batch.")
    local_epochs: Count = _setting("Training", 1, "FedAvg's passes over a user's data.")
    l2_penalty: float = _setting(
        "Training", 0.0, "Adds half this times the update's squared norm to the local loss.", ge=0
    )
    fedsgd_data: Literal["all", "batch"] = _setting(
        "Training", "all", "FedSGD's gradient is on all of a user's data, or on one batch."
    )
    server_optimizer: Literal["plain", "momentum", "adam"] = _setting(
        "Training", "plain", "How the server applies the noised average."
    )
    server_lr: Positive | None = _setting(
        "Training", None, "The server's learning rate. Default: 1, or 0.01 for adam."
    )
    server_lr_decay: float = _setting(
        "Training", 0.0, "The last share of the rounds, in which that rate falls to 0.", ge=0, le=1
    )
    server_momentum: float = _setting(
        "Training", 0.9, "The momentum, also Adam's first decay.", ge=0, lt=1
    )
    eval_every: Count = _setting("Training", 10, "Rounds between evaluations.")
    snapshot_every: Count | None = _setting(
        "Training", None, "Rounds between snapshots, which other runs can fork from."
    )

    public_data: list[str] = _setting(
        "Public data",
        [],
        "Text that needs no protection, with or without authors; may be repeated.",
    )
    public_users: float = _setting(
        "Public data", 0.0, "The fraction of the data's own users who are public.", ge=0, lt=1
    )
    public_rounds: int | None = _setting(
        "Public data",
        None,
        "Public rounds before the private ones. Default: to a plateau, if at all.",
        ge=0,
        le=10**8,
    )
    public_patience: Count | None = _setting(
        "Public data", None, "A plateau is so many checks in a row without gain. Default: 3."
    )
    public_users_per_round: Count = _setting("Public data", 30, "The public cohort.")
    public_server_lr: Positive | None = _setting(
        "Public data", None, "The server's learning rate in public rounds. Default: server_lr."
    )
    public_weight: float = _setting(
        "Public data", 0.0, "The weight of a public update in each private round.", ge=0, le=1
    )
    final_public_weight: float | None = _setting(
        "Public data", None, "That weight in the last round, reached linearly.", ge=0, le=1
    )
    basis: str | None = _setting(
        "Public data", None, "Project updates on the basis in this folder of 'analyze spectrum'."
    )
    basis_rank: Count | None = _setting("Public data", None, "Of its directions. Default: all.")
    basis_noise: Literal["projected", "full"] = _setting(
        "Public data", "projected", "Project the noise too, or keep it in every direction."
    )

    dropout: float = _setting(
        "Rehearsal", 0.0, "The chance that a chosen user's update never arrives.", ge=0, le=1
    )
    availability: Positive = _setting(
        "Rehearsal", 1.0, "The share of each day for which a user is online.", le=1
    )
    rounds_per_day: Count = _setting("Rehearsal", 24, "The length of that day.")

    noise_multiplier: float | None = _setting(
        "Privacy", None, "Noise over sensitivity; 0 is not private.", ge=0, le=1e5
    )
    epsilon: Positive | None = _setting(
        "Privacy", None, "The budget to calibrate the noise to. Default: 8.", le=1e6
    )
    noise_std: float | None = _setting(
        "Privacy", None, "Or give the noise as its standard deviation on the average.", ge=0
    )
    delta: float | None = _setting(
        "Privacy", None, "Default: users ** -1.1, at most 0.001.", gt=0, lt=1
    )
    mechanism: Literal["poisson", "ftrl"] = _setting(
        "Privacy", "poisson", "Secret samples of users, or DP-FTRL, which takes whoever is online."
    )
    min_separation: Count | None = _setting(
        "Privacy", None, "DP-FTRL's rounds between a user's turns. Default: users / cohort."
    )
    max_participations: Count | None = _setting(
        "Privacy", None, "DP-FTRL's most turns of a user. Default: as many as fit."
    )
    clip_norm: Positive = _setting("Privacy", 1.0, "The bound on one user's update.")
    clipping: Literal["flat", "per-layer", "adaptive", "none"] = _setting(
        "Privacy", "flat", "adaptive moves a flat bound each round; none is not private."
    )
    clip_quantile: Positive = _setting(
        "Privacy", 0.5, "The share of updates that an adaptive bound leaves unclipped.", le=1
    )
    clip_count_noise: Positive | None = _setting(
        "Privacy", None, "The noise on adaptive clipping's count. Default: the cohort / 20."
    )
    clip_every_batch: bool = _setting("Privacy", True, "Also clip after every local batch.")
    estimator: Literal["fixed", "clipped", "exact"] = _setting(
        "Privacy", "fixed", "Divide by the expected weight, or the real one; exact is not private."
    )
    sampling: Literal["poisson", "fixed"] = _setting(
        "Privacy", "poisson", "Cohorts of a fixed size are not private."
    )
    schedule: list[Phase] = _setting(
        "Privacy", [], "A change from a round on, as '80:clip_norm=0.1, noise_multiplier=2'."
    )
    accountant: Literal["auto", "moments", "rdp", "pld"] = _setting(
        "Privacy", "auto", "auto reports the tightest that is safe to compute."
    )
    weight_cap: Positive | None = _setting(
        "Privacy", None, "A user with n words or examples weighs min(n / cap, 1). Default: all 1."
    )
    users: Count | None = _setting(
        "Privacy", None, "The declared number of training users. Default: counted."
    )
    total_weight: Positive | None = _setting(
        "Privacy", None, "The declared sum of the users' weights. Default: counted."
    )
    min_total_weight: Positive | None = _setting(
        "Privacy", None, "The clipped estimator's floor. Default: 90% of the total weight."
    )
    projected_users: Count | None = _setting(
        "Privacy", None, "Also project the ε that the same noise would give in this population."
    )
    projected_users_per_round: Positive | None = _setting(
        "Privacy", None, "That projection's cohort. Default: the one with noise multiplier 1."
    )
    ledger: str | None = _setting(
        "Privacy", None, "A further ledger to charge, which adds up several runs on the same users."
    )
    ledger_cap: Positive | None = _setting(
        "Privacy",
        None,
        "Create that ledger with this cap on ε, at the given delta, for good.",
        le=1e6,
    )

    workers: int | None = _setting(
        "Running", None, "Ray workers; 0 trains in this process. Default: one a core.", ge=0
    )
    ray_address: str | None = _setting(
        "Running", None, "Use all of an existing Ray cluster: auto, or its head's host:port."
    )
    device: Literal["cpu", "cuda"] = _setting(
        "Running", "cpu", "Where users train; cuda takes one worker a GPU."
    )
    backend: Literal["auto", "native", "bfloat16", "pytorch", "batched"] = _setting(
        "Running",
        "auto",
        "auto is batched on a GPU, else native for the LSTM, else pytorch. bfloat16 is native "
        "with faster, rounded products.",
    )
    seed: int | None = _setting(
        "Running", None, "Makes the run reproducible, and unfit for private data.", ge=0, lt=2**63
    )
    out: str | None = _setting("Running", None, "The run folder, which must be new or empty.")
    resume: bool = _setting("Running", False, "Continue the run in the run folder.")
    diagnostics: bool = _setting(
        "Running", False, "Also write exact, NON-PRIVATE statistics to the run folder."
    )
    tensorboard: bool = _setting("Running", False, "Also write the metrics for TensorBoard.")
    quiet: bool = _setting("Running", False, "Show no progress.")

    @property
    def names_public(self) -> bool:
        """Whether some text is named as public."""
        return bool(self.public_data or self.public_users)

    @property
    def mixes(self) -> bool:
        """Whether private rounds take in a public update."""
        return bool(self.public_weight or self.final_public_weight)

    def trains_public_first(self, has_public: bool) -> bool:
        """By default public data come first, unless the settings give them another use."""
        if self.public_rounds is not None:
            return self.public_rounds > 0
        if self.public_patience is not None:
            return True
        return has_public and not self.mixes and self.basis is None


def group(title: str) -> set[str]:
    """Return the names of the settings under one heading."""
    return {name for name, field in Settings.model_fields.items() if field.title == title}


# Settings that mean nothing for a user's own Task.
TEXT_ONLY = {*group("Data"), *group("Model"), "public_data", "public_users"}
TEXT_ONLY -= {"init", "init_round", "task"}
LSTM_ONLY = {
    *("vocabulary", "vocabulary_size", "vocabulary_epsilon", "language"),
    *("embedding_size", "state_size", "input_scale", "initialization"),
}
NOISE_SETTINGS = ("noise_multiplier", "epsilon", "noise_std")  # each decides the others
NAMED_VOCABULARIES = ("public", "private")  # anything else is a path
# Settings that a run which starts from another's model takes over from it.
INHERITED = (
    "vocabulary",
    "vocabulary_size",
    "language",
    "held_out",
    "validation",
    "model",
    "lora_rank",
    "embedding_size",
    "state_size",
    "input_scale",
)
# Settings of one sitting, which change nothing that is released and are not stored.
TRANSIENT = group("Running") - {"seed"}
ONLY_FINAL_SCORES = {"eval_every": 10**8}  # no run is longer, and the last round is always scored
