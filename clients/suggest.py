"""Suggest words with a model from `fedpriv export`: python suggest.py FOLDER "i want to"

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


def suggest(folder: Path, text: str, count: int = 5, model: str = "model.onnx") -> list[str]:
    about = json.loads((folder / "model.json").read_text("utf-8"))
    words = (folder / "vocabulary.txt").read_text("utf-8").split()
    first, start = about["ids"]["first_word"], about["ids"]["sentence_start"]
    ids = {word: first + index for index, word in enumerate(words)}
    inputs = [start]
    for token in tokenize(text, about["tokenizer"]):
        if token == about["tokenizer"]["sentence_break"]:
            inputs[-1] = start  # a sentence's last word is never an input
        else:
            inputs.append(ids.get(token, about["ids"]["unknown"]))

    session = onnxruntime.InferenceSession(folder / model)
    hidden = cell = np.zeros((1, about["state_size"]), np.float32)
    for word in inputs[-about["context_words"] :]:  # training saw no longer context
        feed = {"word": np.array([word], np.int64), "hidden": hidden, "cell": cell}
        logits, hidden, cell = session.run(None, feed)
    return [words[index] for index in np.argsort(-logits[0, first:])[:count]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("text")
    parser.add_argument("--model", default="model.onnx", help="or model.int8.onnx")
    arguments = parser.parse_args()
    print(*suggest(arguments.folder, arguments.text, model=arguments.model))
