"""A run's next-word model as a folder that a keyboard can ship."""

from importlib.util import find_spec
from pathlib import Path

from fedpriv.data.tokens import portable_rules
from fedpriv.data.vocabulary import FIRST_WORD, PADDING, SENTENCE_START, UNKNOWN, Vocabulary
from fedpriv.data.word_lists import save_words
from fedpriv.durable import replace_file
from fedpriv.errors import InputError
from fedpriv.runs.disclosures import disclosures
from fedpriv.runs.folder import RunFolder, to_json

FORMAT, VERSION = "fedpriv-export", 1


def export_model(run: RunFolder, out: Path) -> dict[str, int]:
    """Write the models, the vocabulary and the rules, and return each file's size."""
    manifest = run.read_manifest()
    if manifest.settings.get("model") is not None:
        raise InputError(
            f"{run.path} fine-tuned a pretrained model; only the LSTM can be exported."
        )
    if manifest.pretraining:
        raise InputError(f"{run.path} has no privacy to state; export a run that started from it.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already holds files. Choose another `out`.")
    if find_spec("onnx") is None:
        raise InputError(
            "Exporting needs an extra. In fedpriv's checkout, run: pip install '.[onnx]'"
        )
    from fedpriv.nextword.model import WordLSTM
    from fedpriv.nextword.onnx_graph import step_model
    from fedpriv.runs.text import load_text_model
    from fedpriv.training.parameters import to_arrays

    model, vocabulary, unroll = load_text_model(run)
    if not (
        isinstance(model, WordLSTM) and isinstance(vocabulary, Vocabulary) and manifest.resolved
    ):
        raise InputError(f"{run.path} holds no trained LSTM.")
    ledger = run.existing_ledger(run.known_charges())
    spent = ledger.guarantee(manifest.resolved["delta"], manifest.settings["accountant"])
    notes = disclosures(manifest, ledger, None, spent.epsilon, evaluated=True)
    description = {
        "format": FORMAT,
        "version": VERSION,
        "state_size": model.shape.state,
        "context_words": unroll,
        "ids": {
            "padding": PADDING,
            "unknown": UNKNOWN,
            "sentence_start": SENTENCE_START,
            "first_word": FIRST_WORD,
        },
        "tokenizer": portable_rules(vocabulary.language),
        "privacy": {**vars(spent), "notes": list(notes)},
    }
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {out}: {error.strerror}. Choose another `out`.") from None
    for name, quantized in (("model.onnx", False), ("model.int8.onnx", True)):
        replace_file(out / name, step_model(model.shape, to_arrays(model), quantized=quantized))
    save_words(out / "vocabulary.txt", vocabulary)
    replace_file(out / "model.json", to_json(description, indent=2).encode() + b"\n")
    return {path.name: path.stat().st_size for path in sorted(out.iterdir())}
