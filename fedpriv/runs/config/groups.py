"""Every setting of a run, in groups. Flags, TOML keys and keywords all come from here.

The defaults are those for your own Task; a task family's presets replace some.
"""

from typing import Annotated, Literal

from fedpriv.federation.optimizers import BUILT_IN
from fedpriv.runs.config.fields import (
    Column,
    Count,
    Group,
    Names,
    Numbers,
    Positive,
    Trait,
    setting,
)
from fedpriv.runs.config.functions import AcceptsFunction
from fedpriv.runs.config.schedule import Phase
from fedpriv.training.hooks.spec import CLIENT_OPTIMIZERS

NAMED_VOCABULARIES = ("public", "private")  # anything else is a path
_TEACHER_WORDS = 250_000
_HOOK = Trait.HOOK | Trait.PATH


class ReadingSettings(Group):
    """Which files are read, and how."""

    heading = "Data"
    shared_traits = Trait.OF_TASK

    data: list[str] = setting(
        [],
        "A file, folder, glob or Hugging Face data set; may be repeated. Default: Chit-Chat.",
        Trait.PATH,
    )
    user_column: Column | None = setting(
        None, "The column of user ids; without a header, its number. Default: detected."
    )
    text_column: Column | None = setting(
        None, "The column of text; without a header, its number. Default: detected."
    )
    format: Literal["csv", "unquoted", "json", "xml", "text"] | None = setting(
        None, "How to read text files; text is one user a file. Default: detected."
    )
    encoding: str | None = setting(
        None, "The encoding of files that are not Unicode. Default: cp1252, with a warning."
    )
    skip_broken: bool = setting(
        False, "Leave out lines that cannot be read, and say how many, instead of stopping."
    )
    split: str | None = setting(None, "A Hugging Face data set's split. Default: train.")
    dataset_config: str | None = setting(None, "A Hugging Face data set's configuration.")


class TextSettings(Group):
    """How text becomes each user's words."""

    heading = "Data"
    shared_traits = Trait.OF_TASK

    language: str = setting(
        "en",
        "The language of the text, as a code that wordfreq knows, such as en or de.",
        Trait.INHERITED,
    )
    tokens_per_user: Count = setting(
        1600,
        "The most words, or characters, that one user trains on; the rest is left out.",
        Trait.FOR_NODES,
    )
    min_tokens: Count = setting(
        1, "Users with fewer words, or characters, are left out.", Trait.FOR_NODES
    )
    vocabulary: str = setting(
        "public",
        "Where the words come from: 'public' (a word list), 'private' (found in the data, at a "
        "cost in ε), or a file with one word a line.",
        Trait.PATH | Trait.INHERITED,
    )
    vocabulary_size: Count | None = setting(
        None, "How many words to keep. Default: the preset's, or all of a file's.", Trait.INHERITED
    )
    vocabulary_epsilon: Positive | None = setting(
        None,
        "The ε that a private vocabulary may spend. Default: a quarter of epsilon, or 1.",
        ge=0.001,
        le=1000,
    )
    head_words: bool = setting(
        False, "Also report how many of the top 10 predictions are among the most frequent words."
    )
    eval_tokens: Count = setting(
        75_000, "About how many held-out words, or characters, to evaluate on."
    )


class HoldoutSettings(Group):
    """Which users are kept out of training, to evaluate on."""

    heading = "Data"
    shared_traits = Trait.OF_TASK

    held_out: float = setting(
        0.15,
        "The fraction of users kept for evaluation, unprotected.",
        Trait.INHERITED | Trait.FOR_NODES,
        ge=0,
        lt=1,
    )
    validation: float = setting(
        0.0,
        "A further fraction of users kept for tuning, unprotected.",
        Trait.INHERITED | Trait.FOR_NODES,
        ge=0,
        lt=1,
    )
    score_on: Literal["held-out", "validation"] = setting(
        "held-out", "Whether to evaluate on the held-out or on the validation users."
    )
    personalize_epochs: int = setting(
        0,
        "Also score each held-out user after fine-tuning for so many epochs on half of their data.",
        Trait.NOT_CARRIED_OVER,
        ge=0,
        le=10_000,
    )
    personalize_lr: Positive | None = setting(
        None,
        "The learning rate of that fine-tuning. Default: 0.3 times client_lr.",
        Trait.NOT_CARRIED_OVER,
    )


class BenchmarkSettings(Group):
    """Separate test data, and made-up users, as the field's benchmarks have them."""

    heading = "Data"
    shared_traits = Trait.OF_TASK

    test_data: list[str] = setting(
        [],
        "Other users or examples to score on, unprotected, in the form of data; may be repeated.",
        Trait.PATH,
    )
    test_split: str | None = setting(
        None,
        "The Hugging Face split to score on: of test_data, or without that, of data. Default: "
        "test, of test_data.",
    )
    allow_test_overlap: bool = setting(
        False, "Accept test users who also train, as in LEAF's split. This VOIDS the guarantee."
    )
    partition: str | None = setting(
        None,
        "For experiments, deal the examples out to made-up users: iid, dirichlet:ALPHA or "
        "shards:CLASSES. Any user column then serves only to check the test data.",
        Trait.FOR_NODES,
    )
    partitions: Count | None = setting(
        None, "How many users the partition makes.", Trait.FOR_NODES, le=10**8
    )


class ImageSettings(Group):
    """How a table's rows become labelled images."""

    heading = "Images"
    shared_traits = Trait.OF_TASK

    image_column: Column | None = setting(None, "The column of images. Default: detected.")
    label_column: Column | None = setting(
        None, "The column of the class to predict. Default: detected."
    )
    classes: Names | None = setting(
        None,
        "The number of classes, which then go by their numbers, or their names, as a list or with "
        "commas between. Default: the data's "
        "ClassLabel names, or else found in the data and disclosed.",
        Trait.INHERITED,
    )
    image_size: Column | None = setting(
        None,
        "Convert every image to HEIGHTxWIDTHxCHANNELS, such as 32x32x3. Default: the size that "
        "all of them share.",
        Trait.INHERITED,
    )
    pixel_mean: Numbers = setting(
        [0.5],
        "Subtracted from pixels on a scale of 0 to 1: one number, or one for each channel. It "
        "must not come from private data.",
        Trait.INHERITED,
    )
    pixel_std: Numbers = setting(
        [0.5], "What pixels are then divided by, in the same form.", Trait.INHERITED
    )


class ArchitectureSettings(Group):
    """Which model is trained."""

    heading = "Model"
    shared_traits = Trait.OF_TASK | Trait.FOR_NODES

    preset: str | None = setting(
        None,
        "A named set of defaults. Default: quick; accurate for a new LSTM with banded noise; "
        "fine-tune for a Hugging Face model.",
    )
    task: str | None = setting(None, "Your own Task, as module:name or file.py:name.", Trait.PATH)
    model: str | None = setting(
        None,
        "A Hugging Face causal language model's id or folder. Default: the LSTM.",
        Trait.PATH | Trait.INHERITED,
    )
    lora_rank: Count | None = setting(
        None,
        "Train LoRA adapters of this rank. Default: the whole Hugging Face model.",
        Trait.INHERITED,
    )
    network: Literal["logistic", "small-cnn", "cnn"] = setting(
        "small-cnn", "The network that classifies images.", Trait.INHERITED
    )
    alphabet: str | None = setting(
        None,
        "The characters to predict, as one string; any other is unknown. It must not come from "
        "private data. Default: printable ASCII and the line break.",
        Trait.INHERITED,
    )
    embedding_size: Count = setting(
        96, "Dimensions of the embedding of a word or a character.", Trait.INHERITED
    )
    state_size: Count = setting(256, "Dimensions of the LSTM's state.", Trait.INHERITED)
    unroll: Count = setting(10, "The number of words, or characters, in a training sequence.")
    input_scale: Positive = setting(
        1.0, "Factor on the embeddings that enter the LSTM.", Trait.INHERITED
    )
    initialization: Literal["pytorch", "short-memory", "bigram"] = setting(
        "pytorch",
        "The LSTM's first weights. short-memory learns in fewer rounds. bigram starts as an empty "
        "table of word pairs, which stands noise best, and needs a wide embedding.",
        Trait.NOT_CARRIED_OVER,
    )


class StartSettings(Group):
    """The earlier run, or the shipped model, that this run starts from."""

    heading = "Model"

    init: str | None = setting(
        None,
        "A run folder whose model to start from. The privacy that it spent is added to this run's "
        "ε.",
        Trait.PATH,
    )
    init_round: Count | None = setting(
        None,
        "Start from the init run's snapshot of this round. Default: its latest model.",
        Trait.NOT_CARRIED_OVER,
    )
    public_start: bool = setting(
        False,
        "Start from the small English model that ships with fedpriv, which learnt from generated "
        "text. It costs no budget.",
        Trait.OF_TASK | Trait.NOT_CARRIED_OVER,
    )


class TrainingSettings(Group):
    """What users and the server do in a round."""

    heading = "Training"

    algorithm: Literal["fedavg", "fedsgd"] = setting(
        "fedavg", "fedavg trains each user for local epochs; fedsgd takes a single gradient step."
    )
    rounds: Count = setting(100, "Rounds of training.", Trait.NOT_CARRIED_OVER, le=10**8)
    users_per_round: Positive | None = setting(
        None,
        "The expected number of users in a round (the cohort). Default: 11% of the users, at most "
        "200.",
    )
    client_optimizer: Annotated[str, AcceptsFunction(CLIENT_OPTIMIZERS)] = setting(
        "sgd",
        "Each user's optimiser. It may also be a function from parameters to a "
        "torch.optim.Optimizer, as file.py:name.",
        _HOOK | Trait.FOR_NODES,
    )
    client_lr: float = setting(
        0.1, "The learning rate of each user's optimiser. With adam the default is 0.01.", ge=0
    )
    local_update: Annotated[str | None, AcceptsFunction()] = setting(
        None,
        "A function of (model, batches, loss) that trains one user's copy of the model in place, "
        "as file.py:name.",
        _HOOK | Trait.FOR_NODES,
    )
    update_transform: Annotated[str | None, AcceptsFunction()] = setting(
        None,
        "A function from one user's flat update to another, applied before the final clip, as "
        "file.py:name.",
        _HOOK | Trait.FOR_NODES,
    )
    batch_size: Count = setting(32, "Examples, or sequences, in a local batch.")
    local_epochs: Count = setting(1, "How many passes FedAvg makes over a user's data in a round.")
    l2_penalty: float = setting(
        0.0, "FedProx's μ: adds half this times the update's squared norm to the local loss.", ge=0
    )
    sampled_softmax: Count | None = setting(
        None,
        "About how many words a local batch's softmax covers, such as 1024, which trains a large "
        "vocabulary faster. Evaluation uses all. Default: all.",
        Trait.OF_TASK | Trait.FOR_NODES,
    )
    fedsgd_data: Literal["all", "batch"] = setting(
        "all", "Whether FedSGD's gradient is on all of a user's data, or on one batch."
    )
    server_optimizer: Annotated[str, AcceptsFunction(BUILT_IN)] = setting(
        "plain",
        "How the server applies the noised average. It may also be a function from parameters to "
        "a torch.optim.Optimizer, as file.py:name.",
        _HOOK,
    )
    server_lr: Positive | None = setting(
        None, "The server's learning rate. Default: 1; 0.01 for adam and yogi; 0.1 for adagrad."
    )
    server_lr_decay: float = setting(
        0.0,
        "The fraction of the rounds, at the end, over which the server's learning rate falls to 0.",
        ge=0,
        le=1,
    )
    server_momentum: float = setting(
        0.9, "The server's momentum, which is also β1 for adam, yogi and adagrad.", ge=0, lt=1
    )
    server_beta2: float = setting(
        0.99, "For adam and yogi, the decay of the squared updates' average (β2).", ge=0, lt=1
    )
    server_floor: Positive | None = setting(
        None,
        "What adam, yogi and adagrad add to their divisor (τ). Default: 1e-8 for adam, else 0.001.",
    )
    eval_every: Count = setting(10, "Rounds between evaluations.")
    snapshot_every: Count | None = setting(
        None, "Rounds between snapshots, which other runs can fork from.", Trait.NOT_CARRIED_OVER
    )


class PublicSettings(Group):
    """How data that need no protection are used."""

    heading = "Public data"

    public_data: list[str] = setting(
        [],
        "Text that needs no protection, with or without authors; may be repeated.",
        Trait.PATH | Trait.OF_TASK,
    )
    public_users: float = setting(
        0.0,
        "The fraction of the data's own users who are public.",
        Trait.OF_TASK | Trait.FOR_NODES,
        ge=0,
        lt=1,
    )
    public_rounds: int | None = setting(
        None,
        "Rounds of pretraining on public data. Default: until the validation loss stops "
        "improving, unless the public data are mixed in.",
        Trait.NOT_CARRIED_OVER,
        ge=0,
        le=10**8,
    )
    public_patience: Count | None = setting(
        None,
        "Pretraining stops after this many validation checks in a row without gain. Default: 3.",
        Trait.NOT_CARRIED_OVER,
    )
    public_users_per_round: Count = setting(30, "The number of public users in a round.")
    public_server_lr: Positive | None = setting(
        None, "The server's learning rate in public rounds. Default: server_lr."
    )
    public_weight: float = setting(
        0.0, "The weight of a public update in each private round.", ge=0, le=1
    )
    final_public_weight: float | None = setting(
        None, "Change public_weight linearly to this value in the last round.", ge=0, le=1
    )
    basis: str | None = setting(
        None,
        "The output folder of 'fedpriv analyze spectrum'. The noised average is projected on "
        "its top directions.",
        Trait.PATH,
    )
    basis_rank: Count | None = setting(None, "The number of basis directions to use. Default: all.")
    basis_noise: Literal["projected", "full"] = setting(
        "projected", "Whether the noise is projected on the basis too, or kept in every direction."
    )

    @property
    def names_public(self) -> bool:
        """Whether some text is named as public."""
        return bool(self.public_data or self.public_users)

    @property
    def mixes(self) -> bool:
        """Whether private rounds take in a public update."""
        return bool(self.public_weight or self.final_public_weight)

    @property
    def trains_to_plateau(self) -> bool:
        """Whether public rounds end when the validation loss stops improving."""
        return self.public_rounds is None or self.public_patience is not None

    def trains_public_first(self, has_public: bool) -> bool:
        """By default public data come first, unless the settings give them another use."""
        if self.public_rounds is not None:
            return self.public_rounds > 0
        if self.public_patience is not None:
            return True
        return has_public and not self.mixes and self.basis is None


class TeacherSettings(Group):
    """The language model that writes the text for `fedpriv pretrain`."""

    heading = "Distillation"
    shared_traits = Trait.OF_TASK | Trait.PRETRAINING_ONLY | Trait.NOT_CARRIED_OVER

    teacher: str | None = setting(
        None,
        "For pretrain: a Hugging Face causal language model's id or folder. It generates the text "
        "that the LSTM learns from.",
        Trait.PATH,
    )
    teacher_prompts: str | None = setting(
        None,
        "A text file of public prompts for the teacher to continue, with blank lines between. "
        "Default: built-in openings of English chats.",
        Trait.PATH,
    )
    teacher_words: Count | None = setting(
        None, f"About how many words it generates. Default: {_TEACHER_WORDS:,}.", le=5_000_000
    )

    @property
    def words(self) -> int:
        """The number of words after which generation stops."""
        return self.teacher_words or _TEACHER_WORDS


class OutageSettings(Group):
    """How a simulation's users go offline, as devices do."""

    heading = "Simulated outages"
    shared_traits = Trait.SIMULATION_ONLY

    dropout: float = setting(
        0.0, "The chance that a chosen user's update never arrives.", ge=0, le=1
    )
    availability: Positive = setting(1.0, "The share of each day for which a user is online.", le=1)
    rounds_per_day: Count = setting(
        24, "The number of rounds in a simulated day, for availability."
    )


class PrivacySettings(Group):
    """The budget, the mechanism, the clipping and the accounting."""

    heading = "Privacy"

    noise_multiplier: float | None = setting(
        None,
        "The noise's standard deviation on the summed updates, divided by the clip norm (z); 0 "
        "is not private.",
        Trait.NOISE | Trait.NOT_CARRIED_OVER,
        ge=0,
        le=1e5,
    )
    epsilon: Positive | None = setting(
        None,
        "The privacy budget ε, to which the noise is calibrated. Default: 8.",
        Trait.NOISE | Trait.NOT_CARRIED_OVER,
        le=1e6,
    )
    noise_std: float | None = setting(
        None,
        "The noise's standard deviation on the averaged update, in the place of epsilon.",
        Trait.NOISE | Trait.NOT_CARRIED_OVER,
        ge=0,
    )
    noise: Literal["float", "exact"] | None = setting(
        None,
        "exact adds a discrete Gaussian to integer sums, for the poisson mechanism with the fixed "
        "estimator. Default: exact on devices where it applies, and else float.",
        Trait.NOT_CARRIED_OVER,
    )
    delta: float | None = setting(
        None, "The δ of the (ε, δ) guarantee. Default: users ** -1.1, at most 0.001.", gt=0, lt=1
    )
    mechanism: str = setting(
        "poisson",
        "poisson samples users in secret; banded also correlates the noise between rounds; ftrl "
        "(DP-FTRL) correlates it and takes whoever is online.",
    )
    helper: bool = setting(
        False,
        "Secure aggregation with a second server, so that neither sees an update. It uses DP-FTRL, "
        "and both add the noise; a simulation only rehearses that.",
    )
    bands: Count | None = setting(
        None,
        "For banded noise, how many rounds' noise is correlated, and how many groups of users "
        "take turns. Default: the number that leaves the least noise.",
        Trait.OF_MECHANISM,
    )
    min_separation: Count | None = setting(
        None,
        "For DP-FTRL, the fewest rounds between two of a user's turns. Default: users / cohort.",
        Trait.OF_MECHANISM,
    )
    max_participations: Count | None = setting(
        None,
        "For DP-FTRL, the most rounds that one user takes part in. Default: as many as fit.",
        Trait.OF_MECHANISM,
    )
    clip_norm: Positive = setting(1.0, "The largest L2 norm that one user's update may have.")
    clipping: Literal["flat", "per-layer", "adaptive", "none"] = setting(
        "flat",
        "flat bounds the whole update and per-layer each tensor; adaptive moves a flat bound each "
        "round; none is not private.",
    )
    clip_quantile: Positive = setting(
        0.5, "The share of updates that an adaptive bound leaves unclipped.", le=1
    )
    clip_count_noise: Positive | None = setting(
        None,
        "The noise on adaptive clipping's count of unclipped updates. Default: the cohort / 20.",
    )
    clip_every_batch: bool = setting(True, "Also clip after every local batch.")
    estimator: Literal["fixed", "clipped", "exact"] = setting(
        "fixed",
        "What the sum of updates is divided by. fixed: the cohort's expected weight. clipped: "
        "its real weight, with a floor. exact: its real weight, which is not private.",
    )
    sampling: Literal["poisson", "fixed"] = setting(
        "poisson", "For baselines without privacy, fixed draws exactly users_per_round users."
    )
    schedule: list[Phase] = setting(
        [],
        "Change the clip norm or the noise from a round on, as in '80:clip_norm=0.1, "
        "noise_multiplier=2'.",
        Trait.NOT_CARRIED_OVER,
    )
    accountant: Literal["auto", "moments", "rdp", "pld"] = setting(
        "auto", "The method that computes ε. auto reports the tightest that is safe to compute."
    )
    weight_cap: Positive | None = setting(
        None, "A user with n words or examples weighs min(n / cap, 1). Default: all 1."
    )
    users: Count | None = setting(None, "The declared number of training users. Default: counted.")
    total_weight: Positive | None = setting(
        None, "The declared sum of the users' weights. Default: counted."
    )
    min_total_weight: Positive | None = setting(
        None, "The clipped estimator's floor. Default: 90% of the total weight."
    )
    projected_users: Count | None = setting(
        None,
        "Also show the ε that the same noise would give with this many users. It is no guarantee.",
    )
    projected_users_per_round: Positive | None = setting(
        None, "The cohort for that projected ε. Default: the one with noise multiplier 1."
    )
    ledger: str | None = setting(
        None,
        "A file that adds up the ε of several runs on the same users; this run is added to it.",
        Trait.PATH,
    )
    ledger_cap: Positive | None = setting(
        None,
        "Create the shared ledger with this permanent cap on ε, at the given delta.",
        Trait.NOT_CARRIED_OVER,
        le=1e6,
    )


class RunningSettings(Group):
    """Where a run computes, and what it writes."""

    heading = "Running"

    workers: int | None = setting(
        None,
        "The number of Ray workers; 0 trains in this process. Default: one for each core.",
        Trait.TRANSIENT | Trait.SIMULATION_ONLY,
        ge=0,
    )
    ray_address: str | None = setting(
        None,
        "Use all of an existing Ray cluster: auto, or its head's host:port. Default: the variable "
        "RAY_ADDRESS, if that is set.",
        Trait.TRANSIENT | Trait.SIMULATION_ONLY,
    )
    device: Literal["cpu", "cuda"] = setting(
        "cpu",
        "Where users train and built-in tasks are scored; cuda takes one worker for each GPU.",
        Trait.FOR_NODES | Trait.TRANSIENT | Trait.SIMULATION_ONLY,
    )
    backend: Literal["auto", "native", "bfloat16", "pytorch", "batched"] = setting(
        "auto",
        "auto is batched on a GPU, else native for the LSTM, else pytorch with shortcuts for "
        "perceptrons and convolutions. bfloat16 is native with faster, rounded products.",
        Trait.FOR_NODES | Trait.TRANSIENT | Trait.SIMULATION_ONLY,
    )
    seed: int | None = setting(
        None,
        "Makes the run reproducible, and unfit for private data.",
        Trait.NOT_CARRIED_OVER,
        ge=0,
        lt=2**63,
    )
    out: str | None = setting(None, "The run folder, which must be new or empty.", Trait.TRANSIENT)
    resume: bool = setting(False, "Continue the run in the run folder.", Trait.TRANSIENT)
    diagnostics: bool = setting(
        False, "Also write exact, NON-PRIVATE statistics to the run folder.", Trait.TRANSIENT
    )
    tensorboard: bool = setting(False, "Also write the metrics for TensorBoard.", Trait.TRANSIENT)
    quiet: bool = setting(False, "Show no progress.", Trait.TRANSIENT)
