"""Having a teacher write the text that a pretraining run then learns from.

The text grows by a line of generated.jsonl for each batch. A batch depends only on its number, so
an interrupted run goes on to write the same text.
"""

from pathlib import Path

from fedpriv.durable import replace_file
from fedpriv.errors import InputError
from fedpriv.runs.config.algorithm import hooks_of, server_optimizer_of
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.output.progress import Display
from fedpriv.runs.public.prompts import BUILT_IN, read_prompts
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.generated import (
    DRAWS,
    Batch,
    append_batch,
    drop_unfinished_batch,
    read_batches,
)
from fedpriv.runs.tasks.text.corpus import listed_vocabulary


def generate_text(settings: Settings, folder: RunFolder, display: Display) -> None:
    """Fill the folder's generated.jsonl up to the number of words that the settings ask for."""
    name, wanted = str(settings.teacher.teacher), settings.teacher.words
    batches = read_batches(folder.generated)
    drop_unfinished_batch(folder.generated)
    words = sum(batch.words for batch in batches)
    if words >= wanted:
        return
    _check_training(settings)
    prompts = _prompts(settings, folder)
    display.stage("Loading the teacher")
    from fedpriv.nextword.teacher import Teacher

    teacher = Teacher(name, prompts, settings.text.language)
    display.say(f"{name} writes {wanted:,} words, from {len(prompts):,} prompts")
    number, show = len(batches), display.advancing("Generated words", words, wanted)
    while words < wanted:
        prompt = number % len(prompts)
        text, draws = teacher.continuations(prompts[prompt], seed=number, draws=DRAWS)
        if not draws:
            raise InputError(
                f"{name} wrote no word after prompt {prompt + 1:,}; give another `teacher`, or "
                "other `teacher_prompts`."
            )
        author = f"teacher's prompt {prompt + 1}"
        batch = Batch(generated_by=name, user=author, words=len(draws), text=text, draws=draws)
        append_batch(folder.generated, batch)
        number, words = number + 1, words + batch.words
        show(min(words, wanted))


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
