"""Make the package's public start of a folder of `fedpriv pretrain --teacher`.

    python experiments/pack_public_start.py runs/english

fedpriv/models/NOTICE.md has the whole recipe.
"""

import argparse
import hashlib
from dataclasses import replace

import safetensors.numpy

from fedpriv.data.word_lists import load_words
from fedpriv.durable import replace_file
from fedpriv.runs.config.fields import Trait
from fedpriv.runs.config.settings import names_with
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.public_start import SHIPPED, PublicStart


def pack(folder: RunFolder) -> bytes:
    """Return the file's content. The model's name ends in a hash of its weights."""
    manifest = folder.read_manifest()
    if not (folder.summary.exists() and manifest.pretraining) or manifest.settings["init"]:
        raise SystemExit("Give the folder of a finished pretraining that had no --init.")
    if [source.prompts for source in manifest.distillations] != [None]:
        raise SystemExit("The public start learns from one teacher and the built-in prompts alone.")
    weights = folder.model.read_bytes()
    name = f"{SHIPPED.stem}-{hashlib.sha256(weights).hexdigest()[:8]}"
    shared = filter(manifest.uses, names_with(Trait.INHERITED) - {"held_out", "validation"})
    start = PublicStart(
        source=replace(manifest.distillations[0], public_start=name),
        settings=manifest.run_settings.flat(set(shared)),
        words=list(load_words(folder.vocabulary, manifest.settings["language"]).words),
    )
    return safetensors.numpy.save(safetensors.numpy.load(weights), start.metadata())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=RunFolder)
    replace_file(SHIPPED, pack(parser.parse_args().folder))
    print(f"Wrote {SHIPPED}")
