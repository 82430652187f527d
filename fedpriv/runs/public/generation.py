"""Having a teacher write the text that a pretraining run then learns from.

The text grows by a line of generated.jsonl for each batch. A batch depends only on its number, so
an interrupted run goes on to write the same text.
"""

import json
from pathlib import Path
from typing import Any

from fedpriv.data.tokens import BREAK, tokenize
from fedpriv.durable import append_to_file, replace_file
from fedpriv.errors import InputError
from fedpriv.runs.config.algorithm import hooks_of, server_optimizer_of
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.output.progress import Display
from fedpriv.runs.public.prompts import BUILT_IN, read_prompts
from fedpriv.runs.store.documents import to_json
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.tasks.text.corpus import listed_vocabulary

_VERSION = 1  # of each line
_DEFAULT_WORDS = 250_000


def generate_text(settings: Settings, folder: RunFolder, display: Display) -> None:
    """Fill the folder's generated.jsonl up to the number of words that the settings ask for."""
    name, wanted = str(settings.teacher.teacher), settings.teacher.teacher_words or _DEFAULT_WORDS
    batches = stored_batches(folder)
    words = sum(batch["words"] for batch in batches)
    if words >= wanted:
        return
    _check_training(settings)
    prompts = _prompts(settings, folder)
    display.stage("Loading the teacher")
    from fedpriv.nextword.teacher import Teacher

    teacher = Teacher(name, prompts)
    display.say(f"{name} writes {wanted:,} words, from {len(prompts):,} prompts")
    if folder.generated.exists():  # without a line that a crash has cut short
        replace_file(folder.generated, b"".join(map(_line, batches)))
    number, show = len(batches), display.advancing("Generated words", words, wanted)
    while words < wanted:
        prompt = number % len(prompts)
        text = "\n".join(teacher.continuations(prompts[prompt], seed=number))
        count = sum(token != BREAK for token in tokenize(text, settings.text.language))
        if count == 0:
            raise InputError(
                f"{name} wrote no word after prompt {prompt + 1:,}; give another `teacher`, or "
                "other `teacher_prompts`."
            )
        batch = {"version": _VERSION, "generated_by": name, "words": count, "text": text}
        append_to_file(folder.generated, _line(batch | {"user": f"teacher's prompt {prompt + 1}"}))
        number, words = number + 1, words + count
        show(min(words, wanted))


def stored_batches(folder: RunFolder) -> list[dict[str, Any]]:
    """Return the batches that were written whole."""
    path = folder.generated
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    try:
        batches = [json.loads(line) for line in lines]
        if all(batch["version"] == _VERSION and batch["words"] > 0 for batch in batches):
            return batches
    except (ValueError, KeyError, TypeError):
        pass
    raise InputError(
        f"{path} is damaged, or from a later fedpriv. Restore it from a copy, or delete it to have "
        "the teacher write it again."
    )


def _line(batch: dict[str, Any]) -> bytes:
    return to_json(batch).encode() + b"\n"


def _prompts(settings: Settings, folder: RunFolder) -> list[str]:
    """Return the run's own copy of its prompts, which is made first if need be."""
    if not folder.prompts.exists():
        source = Path(settings.teacher.teacher_prompts or BUILT_IN)
        prompts = read_prompts(source, None if source == BUILT_IN else settings.reading.encoding)
        replace_file(folder.prompts, "\n\n".join(prompts).encode())
    return folder.prompts.read_text("utf-8", "replace").split("\n\n")


def _check_training(settings: Settings) -> None:
    """Refuse now what would otherwise stop the training only after all of the generation."""
    hooks_of(settings.training)
    server_optimizer_of(settings.training, settings.public.public_server_lr)
    if settings.start.init is None:
        listed_vocabulary(settings)
    if settings.public.trains_to_plateau and not settings.holdout.held_out:
        raise InputError("`held_out` 0 leaves no text to find a plateau on; give `rounds`.")
