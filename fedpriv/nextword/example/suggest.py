"""Suggest words with a model from `fedpriv export`: python suggest.py FOLDER "i want to"

With --complete, the text's last word is half typed: "i want to g" gives words that begin with g.
With --check, the export's test vectors are run.

It needs onnxruntime, numpy and regex, but neither torch nor fedpriv.
"""

import argparse
import html
import json
import os
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import regex

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime


def tokenize(text: str, rules: dict[str, Any]) -> list[str]:
    text = html.unescape(text.replace("&amp;", "&"))
    text = unicodedata.normalize("NFKC", text.translate(str.maketrans(rules["spelling"])))
    if rules["language"] == "en":
        text = text.casefold()
    else:
        from wordfreq.preprocess import preprocess_text

        text = preprocess_text(text, rules["language"])
    for pattern, replacement in rules["substitutions"]:
        text = regex.sub(pattern, replacement, text)
    return regex.findall(rules["token"], text)


class Keyboard:
    """One of an export's models, with its words."""

    def __init__(self, folder: Path, model: str = "model.onnx") -> None:
        self.about = json.loads((folder / "model.json").read_text("utf-8"))
        self.words = (folder / "vocabulary.txt").read_text("utf-8").split()
        self.session = onnxruntime.InferenceSession(folder / model)

    def ids(self, tokens: list[str]) -> list[int]:
        """Return the model's inputs for some tokens."""
        special = self.about["ids"]
        known = {word: special["first_word"] + index for index, word in enumerate(self.words)}
        inputs = [special["sentence_start"]]
        for token in tokens:
            if token == self.about["tokenizer"]["sentence_break"]:
                inputs[-1] = special["sentence_start"]  # a sentence's last word is never an input
            else:
                inputs.append(known.get(token, special["unknown"]))
        return inputs[-self.about["context_words"] :]  # training saw no longer context

    def logits(self, ids: list[int]) -> Any:
        """Return the score of every id as the next one."""
        hidden = cell = np.zeros((1, self.about["state_size"]), np.float32)
        for word in ids:
            feed = {"word": np.array([word], np.int64), "hidden": hidden, "cell": cell}
            logits, hidden, cell = self.session.run(None, feed)
        return logits[0]

    def ranked(self, tokens: list[str]) -> list[str]:
        """Return all words, with the likeliest to follow the tokens first."""
        logits = self.logits(self.ids(tokens))[self.about["ids"]["first_word"] :]
        return [self.words[index] for index in np.argsort(-logits)]


def suggest(folder: Path, text: str, count: int = 5, model: str = "model.onnx") -> list[str]:
    """Return the likeliest next words."""
    keyboard = Keyboard(folder, model)
    return keyboard.ranked(tokenize(text, keyboard.about["tokenizer"]))[:count]


def complete(folder: Path, text: str, count: int = 5, model: str = "model.onnx") -> list[str]:
    """Return the likeliest words that begin with the letters at the end of the text."""
    keyboard = Keyboard(folder, model)
    rules = keyboard.about["tokenizer"]
    # With one more letter, what is being typed is the last token, even after a space or "don'".
    *context, typed = tokenize(text + "a", rules)
    return [word for word in keyboard.ranked(context) if word.startswith(typed[:-1])][:count]


def failed_vectors(folder: Path, model: str = "model.onnx") -> list[str]:
    """Return the text of each test vector whose tokens, ids or logits come out differently here."""
    keyboard = Keyboard(folder, model)
    tests = json.loads((folder / "test_vectors.json").read_text("utf-8"))
    failed = []
    for vector in tests["vectors"]:
        tokens = tokenize(vector["text"], keyboard.about["tokenizer"])
        ids, expected = keyboard.ids(tokens), vector["expected"][model]
        error = np.abs(keyboard.logits(ids)[expected["ids"]] - expected["logits"]).max()
        is_close = error <= tests["tolerance"][model]
        if not (is_close and tokens == vector["tokens"] and ids == vector["ids"]):
            failed.append(vector["text"])
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text", nargs="?", default="")
    parser.add_argument("--model", default="model.onnx", help="or model.int8.onnx")
    parser.add_argument("--complete", action="store_true", help="complete a half-typed word")
    parser.add_argument("--check", action="store_true", help="run the test vectors")
    arguments = parser.parse_args()
    if not arguments.check:
        answer = complete if arguments.complete else suggest
        print(*answer(arguments.folder, arguments.text, model=arguments.model))
    elif failures := failed_vectors(arguments.folder, arguments.model):
        raise SystemExit(f"These test vectors come out differently here: {failures}")
    else:
        print("All test vectors agree.")
