"""A run's next-word model as a folder that needs no fedpriv: ONNX, or Hugging Face's own files."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpriv.data.tokens import portable_rules
from fedpriv.data.vocabulary import FIRST_WORD, PADDING, SENTENCE_START, UNKNOWN, Vocabulary
from fedpriv.data.word_lists import save_words
from fedpriv.durable import replace_file
from fedpriv.errors import InputError
from fedpriv.runs.output.disclosures import disclosures, privacy_facts
from fedpriv.runs.store.folder import Manifest, RunFolder, to_json

if TYPE_CHECKING:
    from fedpriv.nextword.model import WordLSTM

FORMAT, VERSION = "fedpriv-export", 1


def export_model(run: RunFolder, out: Path) -> dict[str, int]:
    """Write the model, its tokeniser and its description, and return each file's size."""
    manifest = run.read_manifest()
    if manifest.pretraining:
        raise InputError(f"{run.path} has no privacy to state; export a run that started from it.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already holds files. Choose another `out`.")
    if manifest.settings.get("model") is None and find_spec("onnx") is None:
        raise InputError(
            "Exporting needs an extra. In fedpriv's checkout, run: pip install '.[onnx]'"
        )
    from fedpriv.nextword.model import WordLSTM
    from fedpriv.nextword.pretrained import CausalLM
    from fedpriv.runs.tasks.text.task import load_text_model

    model, encoder, unroll = load_text_model(run)
    privacy = describe_privacy(run, manifest)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {out}: {error.strerror}. Choose another `out`.") from None
    description: dict[str, Any] = {"format": FORMAT, "version": VERSION}
    if isinstance(model, CausalLM):
        model.save_pretrained(out)
        description |= {"context_tokens": unroll, "start_token": model.start_token}
    elif isinstance(model, WordLSTM) and isinstance(encoder, Vocabulary):
        description |= _write_lstm(model, encoder, out)
    description["privacy"] = privacy
    replace_file(out / "model.json", to_json(description, indent=2).encode() + b"\n")
    return {path.name: path.stat().st_size for path in sorted(out.iterdir())}


def describe_privacy(run: RunFolder, manifest: Manifest) -> dict[str, Any]:
    """Return what an export says about the privacy of a run that has a model."""
    ledger = run.existing_ledger(run.known_charges())
    spent = ledger.guarantee((manifest.resolved or {})["delta"], manifest.settings["accountant"])
    notes = disclosures(manifest, ledger, run, spent.epsilon, evaluated=True)
    return {**privacy_facts(manifest, ledger, run, spent), "notes": list(notes)}


def _write_lstm(model: "WordLSTM", vocabulary: Vocabulary, out: Path) -> dict[str, Any]:
    """Write the ONNX models and the words, and return what a keyboard needs to know of them."""
    from fedpriv.nextword.onnx_graph import step_model
    from fedpriv.training.parameters import to_arrays

    for name, quantized in (("model.onnx", False), ("model.int8.onnx", True)):
        replace_file(out / name, step_model(model.shape, to_arrays(model), quantized=quantized))
    save_words(out / "vocabulary.txt", vocabulary)
    return {
        "state_size": model.shape.state,
        "context_words": model.shape.unroll,
        "ids": {
            "padding": PADDING,
            "unknown": UNKNOWN,
            "sentence_start": SENTENCE_START,
            "first_word": FIRST_WORD,
        },
        "tokenizer": portable_rules(vocabulary.language),
    }
