"""The families for images and for characters, which share test data, partitions and metrics."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from fedpriv.data.alphabet import Alphabet
from fedpriv.data.images.labels import parse_classes
from fedpriv.data.images.pixels import ImageSize
from fedpriv.data.partitions import Iid, parse_partition
from fedpriv.errors import InputError
from fedpriv.labelled_lines import Row
from fedpriv.runs.config.groups import (
    BenchmarkSettings,
    HoldoutSettings,
    ImageSettings,
    ReadingSettings,
)
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.classification import presets
from fedpriv.runs.tasks.classification.sources import has_test_data
from fedpriv.runs.tasks.family import Inputs, Metric, OnRows, StoredModel, TaskData, TaskFamily
from fedpriv.runs.tasks.survey import Survey
from fedpriv.runs.tasks.text.corpus import tokens_per_round

if TYPE_CHECKING:
    from fedpriv.training.task import Task

_BASELINE = "baseline_accuracy"
_METRICS = {
    "accuracy": Metric(
        title="Accuracy", label="accuracy", is_fraction=True, in_summary=True, beside=_BASELINE
    ),
    "loss": Metric(
        title="Loss", label="loss", higher_is_better=False, in_summary=True, beside=_BASELINE
    ),
    _BASELINE: Metric(
        title="Most frequent class",
        label="most frequent class",
        is_fraction=True,
        is_baseline=True,
        in_summary=True,
        beside=_BASELINE,
    ),
}
_SHARED_SETTINGS = HoldoutSettings.names() | BenchmarkSettings.names() | {"preset"}
_PROMPTS = ("how are yo", "i want t", "thank")  # fixed, since users' own text is private
_MOST_WEIGHTS = 10**9


class ClassificationFamily(TaskFamily):
    """Is scored by its accuracy on held-out users, or on separate test data."""

    metrics = _METRICS
    target: ClassVar[str]  # what the model guesses, within a sentence

    @abstractmethod
    def _open(self, run: RunStore, inputs: Inputs, on_rows: OnRows) -> TaskData:
        """Return the run's users."""

    def open_data(self, run: RunStore, inputs: Inputs, on_rows: OnRows) -> TaskData:
        if run.settings.benchmark.partition is not None:
            run.add_caveat("partition")
        return self._open(run, inputs, on_rows)

    def defaults(self, given: Mapping[str, Any], *, after_public: bool) -> dict[str, Any]:
        values = super().defaults(given, after_public=after_public)
        if has_test_data(Settings.from_flat(given)):
            values["held_out"] = 0.0
        return values

    def check(self, settings: Settings) -> None:
        benchmark = settings.benchmark
        if (benchmark.partition is None) != (benchmark.partitions is None):
            raise InputError(
                "`partition` and `partitions` go together: give the kind, such as iid, and the "
                "number of users to make."
            )
        if benchmark.partition is not None:
            parse_partition(benchmark.partition)

    def check_deployable(self, settings: Settings) -> None:
        if settings.benchmark.partition is not None:
            raise InputError(
                "Devices are real users, so leave out `partition`. The server's `test_data` need "
                "no user ids."
            )

    def describe_evaluation(self, settings: Settings) -> str:
        data = ", ".join(settings.reading.data) or "the Chit-Chat corpus"
        if has_test_data(settings) and settings.holdout.score_on == "held-out":
            return ", ".join(settings.benchmark.test_data) or f"the test split of {data}"
        return f"the {settings.holdout.score_on} users of {data}"

    def closing_rows(self, summary: Mapping[str, Any], folder: RunFolder) -> list[Row]:
        if (baseline := summary.get(_BASELINE)) is None:
            return []
        return [("", f"guessing the most frequent {self.target}: accuracy {baseline:.1%}")]


class ImageFamily(ClassificationFamily):
    """A small network that gives each image one class."""

    title = "an image classifier"
    target = "class"
    presets = {"images": presets.IMAGES}  # noqa: RUF012
    settings = (
        _SHARED_SETTINGS
        | ImageSettings.names()
        | {"data", "user_column", "skip_broken", "split", "dataset_config", "network"}
    )

    def _open(self, run: RunStore, inputs: Inputs, on_rows: OnRows) -> TaskData:
        from fedpriv.runs.tasks.classification.images import open_images

        if not (run.manifest.on_devices and run.settings.benchmark.test_data):
            _require_images(run.settings)
        return open_images(run, inputs, on_rows)

    def check(self, settings: Settings) -> None:
        super().check(settings)
        images = settings.images
        ImageSize.parse(images.image_size)
        parse_classes(images.classes)
        if not images.pixel_mean or not all(0 <= mean <= 1 for mean in images.pixel_mean):
            raise InputError("`pixel_mean` is on a scale of 0 to 1; divide it by 255 if need be.")
        if not images.pixel_std or not all(1e-3 <= std <= 1 for std in images.pixel_std):
            raise InputError("`pixel_std` must be from 0.001 to 1; divide it by 255 if need be.")

    def survey(self, settings: Settings, on_rows: OnRows) -> Survey:
        from fedpriv.runs.tasks.classification.survey import survey_images

        _require_images(settings)
        return survey_images(settings, on_rows)

    def task_on_node(self, description: Any, settings: Settings) -> "Task":
        from fedpriv.runs.tasks.classification.images import described_task

        return described_task(description, settings)

    def load_model(self, folder: RunFolder) -> StoredModel:
        from fedpriv.classification.images import ImageModel
        from fedpriv.runs.tasks.classification.stored import StoredImageModel, trained_network

        model = ImageModel.from_json(folder.started_manifest().model_facts or {})
        return StoredImageModel(model, trained_network(model, folder))

    def describe_training_data(self, settings: Settings) -> str:
        return "the labelled images"


class CharacterFamily(ClassificationFamily):
    """Two LSTM layers that predict each user's next character."""

    title = "the character LSTM"
    target = "character"
    presets = {"characters": presets.CHARACTERS}  # noqa: RUF012
    settings = (
        _SHARED_SETTINGS
        | ReadingSettings.names()
        | {"alphabet", "embedding_size", "state_size", "unroll"}
        | {"tokens_per_user", "min_tokens", "eval_tokens"}
    )
    work_unit = "Characters processed, at most"

    def _open(self, run: RunStore, inputs: Inputs, on_rows: OnRows) -> TaskData:
        from fedpriv.runs.tasks.classification.characters import open_characters

        return open_characters(run, inputs, on_rows)

    def check(self, settings: Settings) -> None:
        super().check(settings)
        partition, architecture = settings.benchmark.partition, settings.architecture
        if partition is not None and not isinstance(parse_partition(partition), Iid):
            raise InputError("Text has no classes to share out, so its only `partition` is iid.")
        ids = len(Alphabet(architecture.alphabet))
        embedding, state = architecture.embedding_size, architecture.state_size
        if (ids + 4 * state) * (embedding + state) + 8 * state**2 > _MOST_WEIGHTS:
            raise InputError(
                f"The model would have more than {_MOST_WEIGHTS:,} weights; lower `state_size` or "
                "`embedding_size`."
            )

    def survey(self, settings: Settings, on_rows: OnRows) -> Survey:
        from fedpriv.runs.tasks.classification.characters import survey_characters

        return survey_characters(settings, on_rows)

    def task_on_node(self, description: Any, settings: Settings) -> "Task":
        from fedpriv.runs.tasks.classification.characters import described_task

        return described_task(description, settings)

    def load_model(self, folder: RunFolder) -> StoredModel:
        from fedpriv.runs.tasks.classification.characters import character_model
        from fedpriv.runs.tasks.classification.stored import StoredCharacterModel, trained_network

        model = character_model(folder.started_manifest().run_settings)
        return StoredCharacterModel(model, trained_network(model, folder))

    def describe_training_data(self, settings: Settings) -> str:
        return f"up to {settings.text.tokens_per_user:,} characters of text from each"

    def work_per_user(self, settings: Settings) -> int:
        return tokens_per_round(settings)

    def closing_rows(self, summary: Mapping[str, Any], folder: RunFolder) -> list[Row]:
        rows, model = super().closing_rows(summary, folder), self.load_model(folder)
        for prompt in _PROMPTS:
            guesses = ", ".join(repr(character) for character, _ in model.suggest(prompt, 3))
            rows.append(("Samples" if prompt == _PROMPTS[0] else "", f"{prompt} → {guesses}"))
        return rows


def _require_images(settings: Settings) -> None:
    if not settings.reading.data:
        raise InputError(
            "There are no default images; give `data`: Parquet files, a LEAF folder or a Hugging "
            "Face data set, such as flwrlabs/femnist."
        )
