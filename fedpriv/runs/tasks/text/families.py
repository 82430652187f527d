"""The two next-word families, which share their data and their metrics."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fedpriv.data.prepare import prepare
from fedpriv.data.word_lists import require_language
from fedpriv.errors import InputError
from fedpriv.labelled_lines import Row
from fedpriv.privacy.registry import mechanism_named
from fedpriv.runs.config.groups import (
    NAMED_VOCABULARIES,
    HoldoutSettings,
    PublicSettings,
    ReadingSettings,
    TeacherSettings,
)
from fedpriv.runs.config.layers import overlay
from fedpriv.runs.config.settings import HOOK_SETTINGS, Settings
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.generated import DRAWS
from fedpriv.runs.store.public_start import read_public_start
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.family import (
    AnalysisUsers,
    Inputs,
    Metric,
    OnRows,
    StoredModel,
    TaskData,
    TaskFamily,
)
from fedpriv.runs.tasks.survey import Survey
from fedpriv.runs.tasks.text import presets
from fedpriv.runs.tasks.text.corpus import listed_vocabulary, read_options, survey, tokens_per_round
from fedpriv.runs.tasks.text.lstm_shape import lstm_shape, require_room_for_bigrams

if TYPE_CHECKING:
    from fedpriv.runs.tasks.text.models import TextModel
    from fedpriv.training.task import Task

_PROMPTS = ("how are", "i want to", "what do")  # fixed, since users' own words are private
_SHARED_SETTINGS = (
    ReadingSettings.names()
    | HoldoutSettings.names()
    | {"preset", "unroll", "tokens_per_user", "min_tokens", "head_words", "eval_tokens"}
    | {"public_data", "public_users"}
)
_METRICS = {
    f"top{k}": Metric(
        title=f"Top-{k} accuracy", label=f"top-{k}", is_fraction=True, in_summary=True
    )
    for k in (1, 3, 5)
}
_METRICS["perplexity"] = Metric(
    title="Perplexity", label="perplexity", higher_is_better=False, in_summary=True
)
_METRICS["baseline_top1"] = Metric(
    title="Most frequent word",
    label="most frequent word",
    is_fraction=True,
    is_baseline=True,
    in_summary=True,
)
_METRICS |= {
    f"head{k}": Metric(title=f"Of the top 10, in the first {k}", label=f"head{k}")
    for k in (10, 50, 100)
}


class NextWordFamily(TaskFamily):
    """Predicts each user's next word, and is scored on held-out users."""

    metrics = _METRICS
    work_unit = "Words processed, at most"

    @abstractmethod
    def model(self, settings: Settings) -> "TextModel":
        """Return the network and the tokeniser that the settings describe."""

    def open_data(self, run: RunStore, inputs: Inputs, on_rows: OnRows) -> TaskData:
        from fedpriv.runs.tasks.text.data import open_text

        return open_text(run, self.model(run.settings), inputs.dataset, on_rows)

    def survey(self, settings: Settings, on_rows: OnRows) -> Survey:
        vocabulary = listed_vocabulary(settings)
        store = prepare(settings.reading.data, read_options(settings.reading), vocabulary, on_rows)
        known = f"the vocabulary of {len(vocabulary.words):,} words"
        advice = "Most words are unknown: check --language and --text-column."
        return survey(store, settings, known, advice)

    def fits_one_batch(self, settings: Settings) -> bool:
        batch = settings.training.batch_size * settings.architecture.unroll
        return settings.text.tokens_per_user <= batch

    def task_on_node(self, description: Any, settings: Settings) -> "Task":
        from fedpriv.runs.tasks.text.data import described_task

        return described_task(description, self.model(settings))

    def describe_evaluation(self, settings: Settings) -> str:
        if settings.reading.data:
            return f"the held-out users of {', '.join(settings.reading.data)}"
        return "the held-out users of the Chit-Chat corpus, since no --data was given"

    def load_model(self, folder: RunFolder) -> StoredModel:
        return self.model(folder.started_manifest().run_settings).load(folder)

    def describe_training_data(self, settings: Settings) -> str:
        return f"up to {settings.text.tokens_per_user:,} tokens of text from each"

    def work_per_user(self, settings: Settings) -> int:
        return tokens_per_round(settings)

    def remarks(self, settings: Settings, summary: Mapping[str, Any]) -> list[str]:
        before = (summary["initial_metrics"] or {}).get("perplexity")
        if before and (summary["perplexity"] or 0) > 1.02 * before:
            return [
                "The private rounds made the model worse; try a lower server_lr, or larger cohorts."
            ]
        return []

    def closing_rows(self, summary: Mapping[str, Any], folder: RunFolder) -> list[Row]:
        rows, model = [], self.load_model(folder)
        if (baseline := summary["baseline_top1"]) is not None:
            rows.append(("", f"guessing the most frequent word: top-1 {baseline:.1%}"))
        for prompt in _PROMPTS:
            words = ", ".join(word for word, _ in model.suggest(prompt, 3))
            rows.append(("Samples" if prompt == _PROMPTS[0] else "", f"{prompt} → {words}"))
        return rows

    def analysis_users(
        self,
        folder: RunFolder,
        settings: Settings,
        given: Mapping[str, Any],
        on_rows: OnRows,
        *,
        nonprivate: bool,
    ) -> AnalysisUsers:
        from fedpriv.runs.tasks.text.analysis import users_to_analyze

        if "task" in given:
            raise InputError(f"{folder.path} trained a next-word model; leave out `task`.")
        return users_to_analyze(folder, self.model(settings), given, on_rows, nonprivate=nonprivate)


class LstmFamily(NextWordFamily):
    """The paper's LSTM on a vocabulary of words."""

    title = "the LSTM"
    presets = {  # noqa: RUF012
        "quick": presets.QUICK,
        "accurate": presets.ACCURATE,
        "paper": presets.PAPER,
    }
    settings = (
        _SHARED_SETTINGS
        | {"vocabulary", "vocabulary_size", "vocabulary_epsilon", "language"}
        | {"embedding_size", "state_size", "input_scale", "initialization", "sampled_softmax"}
        | {"public_start", *TeacherSettings.names()}
    )
    has_secret_phrases = True
    predicts_words = True

    def model(self, settings: Settings) -> "TextModel":
        from fedpriv.runs.tasks.text.models import Lstm

        return Lstm(settings)

    def default_preset(self, given: Mapping[str, Any]) -> str:
        if "init" in given:  # which has fixed the model
            return "quick"
        return presets.FOR_MECHANISM.get(given.get("mechanism", ""), "quick")

    def defaults(self, given: Mapping[str, Any], *, after_public: bool) -> dict[str, Any]:
        values = super().defaults(given, after_public=after_public)
        if rates := _RATES.get(values["preset"]):
            if given.get("public_start"):
                values, after_public = values | read_public_start().settings, True
            settings = Settings.from_flat(overlay(values, given))
            trains_first = settings.public.trains_public_first(settings.public.names_public)
            values |= rates(settings, after_public or trains_first)
        distils = "teacher" in given and given.get("algorithm") != "fedavg"
        if distils and values["preset"] == "quick":
            values |= _quick_distilling(given)
        if given.get("vocabulary", "public") not in NAMED_VOCABULARIES:
            del values["vocabulary_size"]  # a file is used whole
        if "weight_cap" in values and "tokens_per_user" in given:
            values["weight_cap"] = min(values["weight_cap"], given["tokens_per_user"])
        return values

    def check(self, settings: Settings) -> None:
        require_language(settings.text.language)
        if settings.start.public_start:
            _require_public_starts_form(settings)
        if settings.architecture.initialization == "bigram":
            require_room_for_bigrams(settings.architecture)
        # The words are not known yet, so this is the least that the model can be.
        lstm_shape(settings.architecture, vocabulary=1).require_trainable()

    def comparison_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        is_quick = given.get("preset", self.default_preset(given)) == "quick"
        return dict(presets.QUICK_COMPARISON) if is_quick else {}

    def tuned_values(self, given: Mapping[str, Any], *, private: bool) -> dict[str, Any] | None:
        changes = {"data", "init", "public_start", *HOOK_SETTINGS, *PublicSettings.names()}
        settings = Settings.from_flat(given)
        if given.keys() & changes or settings.architecture.preset not in (None, "quick"):
            return None
        if mechanism_named(settings.privacy.mechanism).correlated_noise:
            return None
        # FedAvg's clip norm for a comparison suits only the local training that it was tuned with.
        # The preset's own clips every update, and so suits any.
        is_as_tuned = presets.QUICK_COMPARISON.items() <= given.items()
        is_as_tuned &= given.keys().isdisjoint({"client_lr", "clip_norm", "local_epochs", "unroll"})
        tuned = presets.QUICK_COMPARISON_TUNED if is_as_tuned else presets.QUICK_TUNED
        return dict(tuned[settings.training.algorithm, private])

    def licence_notices(self, folder: RunFolder) -> list[str]:
        from fedpriv.runs.tasks.text.vocabulary_notice import vocabulary_notice

        sources = map(str, folder.read_manifest().distillations)
        return [vocabulary_notice(folder), *sources]

    def check_deployable(self, settings: Settings) -> None:
        if settings.text.vocabulary == "private" and settings.start.init is None:
            raise InputError("Devices send no words, so `vocabulary` must be public or a file.")

    def remarks(self, settings: Settings, summary: Mapping[str, Any]) -> list[str]:
        remarks = super().remarks(settings, summary)
        if settings.running.backend == "auto" and summary["backend"] == "pytorch":
            training = settings.training
            is_sgd = training.client_optimizer == "sgd" and training.local_update is None
            cause = "is not built" if is_sgd else "runs only plain SGD"
            remarks.append(f"The native kernel {cause}, so this run used the slower PyTorch path.")
        return remarks


class PretrainedFamily(NextWordFamily):
    """A causal language model from Hugging Face, trained whole or through LoRA adapters."""

    title = "a pretrained `model`"
    presets = {"fine-tune": presets.FINE_TUNE}  # noqa: RUF012
    settings = _SHARED_SETTINGS | {"model", "lora_rank"}

    def model(self, settings: Settings) -> "TextModel":
        from fedpriv.runs.tasks.text.models import Pretrained

        return Pretrained(settings)

    def defaults(self, given: Mapping[str, Any], *, after_public: bool) -> dict[str, Any]:
        values = super().defaults(given, after_public=after_public)
        if given.get("lora_rank") is None:
            values["server_lr"] = presets.WHOLE_MODEL_SERVER_LR
        return values


def _quick_distilling(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recipe for a teacher's text, with rounds enough to train on each draw once."""
    values: dict[str, Any] = dict(presets.QUICK_DISTILLING)
    if "public_patience" not in given:
        settings = Settings.from_flat(overlay(values, given))
        words_a_round = settings.public.public_users_per_round * settings.text.tokens_per_user
        values["public_rounds"] = math.ceil(settings.teacher.words * DRAWS / words_a_round)
    return values


def _require_public_starts_form(settings: Settings) -> None:
    fixed = read_public_start().settings
    for name, value in settings.flat(fixed).items():
        if value != fixed[name]:
            raise InputError(
                f"`public_start` is a model whose `{name}` is {fixed[name]!r}, but this run's is "
                f"{value!r}. Keep the quick `preset` and its value, or make a start of your own "
                "with 'fedpriv pretrain' and give it as `init`."
            )


def _quick_rates(settings: Settings, after_public: bool) -> dict[str, Any]:
    """Return the quick preset's learning rates and clip norm, which depend on the kind of run."""
    algorithm, privacy, public = settings.training.algorithm, settings.privacy, settings.public
    values = dict(presets.QUICK_TUNED[algorithm, True])
    can_be_spoilt = after_public and 0 not in (privacy.noise_multiplier, privacy.noise_std)
    if mechanism_named(privacy.mechanism).correlated_noise:
        values |= presets.QUICK_CORRELATED
        return values | presets.QUICK_CORRELATED_AFTER_PUBLIC if can_be_spoilt else values
    values["public_server_lr"] = presets.QUICK_TUNED[algorithm, False]["server_lr"]
    if can_be_spoilt:
        source = "own users" if public.public_users else "other"
        values["server_lr"] = presets.QUICK_AFTER_PUBLIC[source]
    return values


def _accurate_rates(settings: Settings, after_public: bool) -> dict[str, Any]:
    """Return the accurate preset's learning rates, which depend on the algorithm and on ε."""
    largest = presets.ACCURATE_LARGEST_EPSILON
    per_epsilon = presets.ACCURATE_LR_PER_EPSILON["after public" if after_public else "untrained"]
    return {
        "client_lr": presets.ACCURATE_CLIENT_LR[settings.training.algorithm],
        "server_lr": round(per_epsilon * min(settings.privacy.epsilon or largest, largest), 12),
    }


_RATES = {"quick": _quick_rates, "accurate": _accurate_rates}
