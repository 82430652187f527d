"""The prompts that a teacher continues: the built-in ones, or those in a user's file."""

import re
from collections import Counter
from pathlib import Path

from fedpriv.data.compression import open_bytes
from fedpriv.data.encoding import decode
from fedpriv.data.origin import Origin, ReadOptions
from fedpriv.errors import InputError, warn

# Model-written openings of everyday English chats. None is taken from a corpus.
BUILT_IN = Path(__file__).with_name("prompts.txt")
_LONGEST_FILE, _LONGEST_PROMPT = 1_000_000, 2000  # characters


def read_prompts(path: Path, encoding: str | None = None) -> list[str]:
    """Return the paragraphs of a text file, or its lines if it has only one paragraph."""
    remedy = "`teacher_prompts` needs a text file with a blank line between prompts."
    if not path.is_file():
        raise InputError(f"Cannot read {path}: there is no such file. {remedy}")
    origin = Origin(str(path), ReadOptions(encoding=encoding), Counter())
    with open_bytes(path) as file, decode(file, origin) as content:
        text = content.read(_LONGEST_FILE + 1)
    for warning in origin.warnings:
        warn(f"{path} {warning}")
    if len(text) > _LONGEST_FILE:
        raise InputError(f"{path} has over {_LONGEST_FILE:,} characters; give fewer prompts.")
    if re.search("[\0\udc80-\udcff]", text):
        raise InputError(f"{path} is not text, or is in another `encoding`. {remedy}")
    text = "\n".join(" ".join(line.split()) for line in text.splitlines()).strip()
    if not text:
        raise InputError(f"{path} is empty. {remedy}")
    prompts = re.split(r"\n{2,}", text) if "\n\n" in text else text.split("\n")
    for number, prompt in enumerate(prompts, start=1):
        if len(prompt) > _LONGEST_PROMPT:
            raise InputError(
                f"Prompt {number:,} of {path} has {len(prompt):,} characters, and the limit is "
                f"{_LONGEST_PROMPT:,}. {remedy}"
            )
    return prompts
