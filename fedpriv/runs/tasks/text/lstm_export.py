"""The LSTM as files for a keyboard."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fedpriv.data.tokens import portable_rules, tokenize
from fedpriv.data.vocabulary import FIRST_WORD, PADDING, SENTENCE_START, UNKNOWN, Vocabulary
from fedpriv.data.word_lists import save_words
from fedpriv.durable import replace_file
from fedpriv.nextword.model import WordLSTM
from fedpriv.runs.tasks.exporting import Example, Exported, create_folder, open_onnx, require_onnx
from fedpriv.training.parameters import to_arrays

_FILES = {"model.onnx": False, "model.int8.onnx": True}  # with whether it is quantised
# Between them they have every step of the tokeniser, an unknown word and a context that is cut.
_TEXTS = (
    "",
    "i want to",
    "Thanks! How ARE",
    "I’m at www.example.org/a?b &amp; it's 3.14 zzyzx",
    "one two three four five six seven eight nine ten and then some more of the",
)


def export_lstm(network: WordLSTM, vocabulary: Vocabulary, out: Path) -> Exported:
    """Write the ONNX models, the words, and a program that uses them."""
    require_onnx()
    from fedpriv.nextword.onnx_graph import step_model

    create_folder(out)
    shape, arrays = network.shape, to_arrays(network)
    for name, quantized in _FILES.items():
        replace_file(out / name, step_model(shape, arrays, quantized=quantized))
    save_words(out / "vocabulary.txt", vocabulary)
    program = files("fedpriv.nextword").joinpath("example", "suggest.py")
    replace_file(out / program.name, program.read_bytes())
    description = {
        "state_size": shape.state,
        "context_words": shape.unroll,
        "ids": {
            "padding": PADDING,
            "unknown": UNKNOWN,
            "sentence_start": SENTENCE_START,
            "first_word": FIRST_WORD,
        },
        "tokenizer": portable_rules(vocabulary.language),
    }
    networks = {name: _SteppedOnnx(out / name, shape.state) for name in _FILES}
    return Exported(description, networks, [_example(t, vocabulary, shape.unroll) for t in _TEXTS])


def _example(text: str, vocabulary: Vocabulary, unroll: int) -> Example:
    ids = list(map(int, vocabulary.context(text)[-unroll:]))
    described = {"text": text, "tokens": tokenize(text, vocabulary.language), "ids": ids}
    return Example(described, torch.tensor([ids]))


class _SteppedOnnx(nn.Module):
    """Feeds an exported step one word after another, from zero state."""

    def __init__(self, path: Path, state: int) -> None:
        super().__init__()
        self._session, self._state = open_onnx(path), state

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        hidden = cell = np.zeros((len(inputs), self._state), np.float32)
        steps = []
        for word in inputs.long().numpy().T:
            feed = {"word": word, "hidden": hidden, "cell": cell}
            logits, hidden, cell = self._session.run(None, feed)
            steps.append(logits)
        return torch.from_numpy(np.stack(steps, axis=1))
