"""The next-word networks with their tokenisers: how each is built, loaded and exported."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fedpriv.data.vocabulary import (
    Encoder,
    Vocabulary,
)
from fedpriv.data.word_lists import load_words
from fedpriv.nextword.model import WordLSTM
from fedpriv.nextword.predict import suggest
from fedpriv.nextword.pretrained import CausalLM, Subwords
from fedpriv.nextword.sampled_softmax import sampler_for
from fedpriv.nextword.sequences import UserSequences
from fedpriv.nextword.task import LstmTask, NextWordTask, Score
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.model_file import load_model
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.exporting import Exported, create_folder
from fedpriv.runs.tasks.family import OnRows
from fedpriv.runs.tasks.text.lstm_export import export_lstm
from fedpriv.runs.tasks.text.lstm_shape import describe_model, lstm_shape
from fedpriv.runs.tasks.text.vocabulary import settle_vocabulary


@dataclass(frozen=True)
class TextModel(ABC):
    """The network that a run's settings describe."""

    settings: Settings

    @abstractmethod
    def settle_encoder(self, run: RunStore, sources: Sequence[Any], on_rows: OnRows) -> Encoder:
        """Return the run's vocabulary or tokeniser, finding and paying for a private one."""

    @abstractmethod
    def stored_encoder(self, folder: RunFolder) -> Encoder:
        """Return the vocabulary or tokeniser of a run that has started."""

    @abstractmethod
    def task(self, users: UserSequences, score: Score | None, vocabulary: int) -> NextWordTask:
        """Return the task on these users, for an encoder with so many ids."""

    @abstractmethod
    def load(self, folder: RunFolder) -> "LoadedModel":
        """Return the model that a run last saved."""

    def encoder_files(self, encoder: Encoder) -> dict[str, bytes]:
        """Return the run folder's files that `stored_encoder` reads, by name."""
        return {}

    def describe_for_devices(self, encoder: Encoder) -> str:
        """Return what a device needs in order to build the network."""
        return ""


@dataclass(frozen=True)
class LoadedModel(ABC):
    """A trained network with its tokeniser and its length of context."""

    network: Any
    encoder: Any
    unroll: int

    def suggest(self, text: str, count: int) -> list[tuple[str, float]]:
        """Return the likeliest words to follow `text`, each with its probability."""
        return suggest(self.network, self.encoder, self.unroll, text, count)

    @abstractmethod
    def export(self, out: Path) -> Exported:
        """Create the folder, and write the model into it."""


class Lstm(TextModel):
    """The paper's LSTM, whose vocabulary is kept in the run folder."""

    def settle_encoder(self, run: RunStore, sources: Sequence[Any], on_rows: OnRows) -> Encoder:
        return settle_vocabulary(run, sources, on_rows)

    def stored_encoder(self, folder: RunFolder) -> Vocabulary:
        return load_words(folder.vocabulary, self.settings.text.language)

    def task(self, users: UserSequences, score: Score | None, vocabulary: int) -> NextWordTask:
        architecture = self.settings.architecture
        shape = lstm_shape(architecture, vocabulary)
        sampler = sampler_for(vocabulary, self.settings.training.sampled_softmax)
        return LstmTask(shape, architecture.initialization, users, score, sampler)

    def load(self, folder: RunFolder) -> LoadedModel:
        vocabulary = self.stored_encoder(folder)
        network = WordLSTM(lstm_shape(self.settings.architecture, len(vocabulary)))
        load_model(folder.model, network)
        return _LoadedLstm(network.eval(), vocabulary, network.shape.unroll)

    def encoder_files(self, encoder: Any) -> dict[str, bytes]:
        return {RunFolder("").vocabulary.name: "\n".join(encoder.words).encode()}

    def describe_for_devices(self, encoder: Any) -> str:
        shape, text = lstm_shape(self.settings.architecture, len(encoder)), self.settings.text
        sample = self.settings.training.sampled_softmax
        return describe_model(shape, encoder, text.min_tokens, text.tokens_per_user, sample)


class _LoadedLstm(LoadedModel):
    network: WordLSTM
    encoder: Vocabulary

    def export(self, out: Path) -> Exported:
        return export_lstm(self.network, self.encoder, out)


class Pretrained(TextModel):
    """A Hugging Face model, which brings its own tokeniser."""

    def settle_encoder(self, run: RunStore, sources: Sequence[Any], on_rows: OnRows) -> Encoder:
        return Subwords(str(self.settings.architecture.model))

    def stored_encoder(self, folder: RunFolder) -> Encoder:
        return Subwords(str(self.settings.architecture.model))

    def task(self, users: UserSequences, score: Score | None, vocabulary: int) -> NextWordTask:
        return NextWordTask(self._builder(), users, score)

    def load(self, folder: RunFolder) -> LoadedModel:
        encoder, network = self.stored_encoder(folder), self._builder()()
        load_model(folder.model, network)
        return _LoadedPretrained(network.eval(), encoder, self.settings.architecture.unroll)

    def _builder(self) -> Callable[[], CausalLM]:
        architecture = self.settings.architecture
        return partial(
            CausalLM, str(architecture.model), architecture.lora_rank, architecture.unroll
        )


class _LoadedPretrained(LoadedModel):
    network: CausalLM

    def export(self, out: Path) -> Exported:
        """Write the files that transformers and peft load."""
        create_folder(out)
        self.network.save_pretrained(out)
        return Exported({"context_tokens": self.unroll, "start_token": self.network.start_token})
