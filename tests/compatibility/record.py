"""Archive what this release stores and offers, for later releases to be tested against.

    python tests/compatibility/record.py tests/compatibility/v2.zip [WORD ...]

Add an archive when a format or the interface grows. Never replace one. With words, it records only
the commands that contain one of them, so that the tests do not repeat the others.
"""

import inspect
import json
import os
import runpy
import sys
import tempfile
import zipfile
from contextlib import chdir, redirect_stdout, suppress
from dataclasses import replace
from io import StringIO
from pathlib import Path
from unittest import mock

import click
import pyarrow.parquet
import typer

import fedpriv
from fedpriv.cli.main import app
from fedpriv.deploy.device.folder import DeviceFolder
from fedpriv.deploy.helper.folder import HelperFolder
from fedpriv.deploy.helper.records import FolderRecords
from fedpriv.federation.turns import Turn
from fedpriv.privacy.blt import DpFtrl
from fedpriv.privacy.secure_aggregation.description import Description
from fedpriv.privacy.secure_aggregation.device import masked_upload
from fedpriv.privacy.secure_aggregation.helper import Helper
from fedpriv.privacy.secure_aggregation.sealing import key_bytes
from fedpriv.runs.engine.private_rounds import PrivateRounds
from fedpriv.runs.store import public_start
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.tasks.text.families import LstmFamily

PHRASES = ["what is your name", "i want to go home", "thank you very much", "how are you today"]
MODEL = "--vocabulary=words.txt --embedding-size=4 --state-size=4 --seed=0 --workers=0 --quiet"
RUN = f"{MODEL} --data=chat.csv --rounds=4 --users-per-round=10 --accountant=rdp --eval-every=2"
INTERRUPTED = {
    "sampled": "--noise-multiplier=1 --clipping=adaptive --clip-count-noise=3 --snapshot-every=2 "
    "--schedule=4:noise_multiplier=2 --ledger=shared.jsonl --ledger-cap=20 --delta=1e-3",
    "ftrl": "--noise-multiplier=2 --mechanism=ftrl",
    "banded": "--noise-multiplier=2 --mechanism=banded --bands=3",
    "exact": "--noise-multiplier=1 --noise=exact",
}
IMAGES = (
    "--preset=images --data=images.parquet --network=logistic --classes=2 --noise-multiplier=1 "
    "--rounds=4 --users-per-round=5 --seed=0 --workers=0 --accountant=rdp --quiet "
    "--update-transform=torch:tanh --server-optimizer=torch.optim:AdamW"
)
FINISHED = [
    f"compare {RUN} --epsilon=8 --seeds=1 --trials=0 --no-baseline --out=comparison",
    f"pretrain {MODEL} --data=public.csv --rounds=2 --out=pretrained",
    "analyze spectrum pretrained --data=public.csv --updates=4 --workers=0 --seed=0 --out=basis",
    f"forecast {MODEL} --data=chat.csv --users=10000 --users-per-round=500 --rounds=4 --epsilon=3 "
    "--accountant=rdp --mechanism=banded --out=forecast",
    "deploy init server --host=localhost",
    "deploy join device server/invitation.json",
    "deploy enrol server first device/device.pub",
    "deploy invite server second",
    "deploy policy device --most-turns=5 --largest-clip-norm=2",
    "deploy helper init helper --host=localhost --server=server/invitation.json --epsilon=9 "
    "--delta=1e-5",
    "deploy helper policy helper --largest-epsilon=4",
    "deploy helper use server helper/helper.json",
    "deploy join masking server/invitation.json",
    "deploy helper use masking helper/helper.json",
    f"deploy demo {MODEL.replace('--workers=0', '')} --data=chat.csv --helper --out=masked",
]
# Each is run on the archive's files, and must go on giving these facts.
SCORED = ["epsilon", "delta", "charged_rounds", "perplexity"]
USES = {
    "simulate --resume --workers=0 --out=sampled": SCORED,
    "simulate --resume --workers=0 --out=ftrl": SCORED,
    "simulate --resume --workers=0 --out=banded": SCORED,
    "simulate --resume --workers=0 --out=exact": ["epsilon", "charged_rounds"],
    "simulate --resume --workers=0 --out=forecast": ["epsilon", "noise_std"],
    "statement banded": ["epsilon", "known_cohorts_epsilon", "bands"],
    f"simulate {RUN} --noise-multiplier=1 --init=sampled --init-round=2 --out=new": SCORED,
    f"simulate {RUN} --noise-multiplier=1 --init=pretrained --basis=basis --out=new": SCORED,
    f"simulate {RUN} --noise-multiplier=1 --ledger=shared.jsonl --out=new": SCORED,
    "simulate sampled/config.toml --workers=0 --out=new": SCORED,
    "simulate --resume --workers=0 --out=images": ["epsilon", "charged_rounds", "accuracy"],
    "statement images": ["epsilon", "caveats"],
    "statement sampled": ["epsilon", "delta"],
    "predict pretrained thank": ["suggestions"],
    "pretrain --resume --workers=0 --out=taught": ["generated_words", "perplexity"],
    "simulate --resume --workers=0 --out=started": SCORED,
    "report comparison": [],
    "compare --resume --workers=0 --out=comparison": [],
    "deploy status server": ["address", "devices"],
    "deploy revoke server second": ["devices"],
    "deploy status device": ["running", "policy", "sent"],
    "deploy status masking": ["helper"],
    "deploy helper status helper": ["fingerprint", "policy", "releases", "epsilon", "cap_left"],
    "deploy helper statement helper": ["epsilon", "epsilon_against", "caveats"],
    "statement masked": ["epsilon", "server_sees_updates", "caveats"],
}
TURN = {"id": "mechanism", "step": 0, "min_separation": 2, "max_participations": 2}
_LEFT_OUT = (".png", ".svg", ".pdf", ".html", ".lock", ".key")  # never read again, or private keys
_FOLDER = b"<folder>"  # stands for the absolute path in stored settings


def interface():
    """Return the public flags, and the parameters of the public Python names."""
    found = {}

    def visit(command, path):
        found[path] = [name for p in command.params for name in p.opts + p.secondary_opts]
        for name, child in command.commands.items() if isinstance(command, click.Group) else ():
            visit(child, f"{path} {name}")

    visit(typer.main.get_command(app), "fedpriv")
    for name in set(fedpriv.__all__) - {"InputError"}:
        found[f"fedpriv.{name}"] = list(inspect.signature(getattr(fedpriv, name)).parameters)
    return found


def _command(line):
    with redirect_stdout(StringIO()) as out:
        app([*line.split(), "--json"], standalone_mode=False)
    return out.getvalue()


def _write_files():
    Path("words.txt").write_text("\n".join(sorted(set(" ".join(PHRASES).split()))))
    for name, users in (("chat", 40), ("public", 20)):
        rows = [f"{name}{u},{PHRASES[(u + i) % 4]}" for u in range(users) for i in range(3)]
        Path(f"{name}.csv").write_text("\n".join(["user,text", *rows]))
    real = PrivateRounds.step
    images = [
        {"user": u, "label": (u + i) % 2, "image": [[(u + i) % 2, u / 40], [i / 3, 0.5]]}
        for u in range(40)
        for i in range(3)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(images), "images.parquet")
    runs = {out: f"{RUN} {flags}" for out, flags in INTERRUPTED.items()} | {"images": IMAGES}
    for out, flags in runs.items():
        steps = iter([real, real, mock.Mock(side_effect=KeyboardInterrupt)])
        cut = mock.patch.object(PrivateRounds, "step", lambda *a, steps=steps: next(steps)(*a))
        with cut, suppress(click.Abort):
            _command(f"simulate {flags} --out={out}")
    for line in FINISHED:
        _command(line)
    DeviceFolder(Path("device")).admit(TURN)
    sent = Turn(round="1", call="c", clip_norm=1.0, noise_multiplier=1.0, values=9, fingerprint="f")
    DeviceFolder(Path("device")).journal.record(sent)
    _write_distilled()
    _write_helpers_step()


def _write_helpers_step():
    """Leave a mechanism after its first step, in which one device has had its only turn."""
    folder, device = HelperFolder(Path("helper")), DeviceFolder(Path("masking")).private_key()
    helper = Helper(folder.private_key(), FolderRecords(folder, lambda _: None))
    limits = DpFtrl(min_separation=1, max_participations=1)
    proposal = Description.for_run(limits, 2.0, length=3, steps=2, cohort=1)
    description = replace(proposal, nonce=helper.begin(proposal.to_bytes()))
    sealed = masked_upload(None, description, 0, folder.card().key, device).sealed
    helper.admit(description.digest, 0, key_bytes(device.public_key()), sealed)
    helper.close(description.digest, 0)


def _write_distilled():
    """Leave a pretraining on made-up teacher's text, and a run from a public start, untrained."""
    text = "\n".join(PHRASES * 4)
    draws = [" ".join([word, *[word, "you"] * 8]) for word in text.split()]
    teacher = mock.Mock(**{"return_value.continuations.return_value": (text, draws)})
    # A path in the start's metadata would not survive the move to another folder.
    model, run = (f.replace("--vocabulary=words.txt", "--vocabulary-size=99") for f in (MODEL, RUN))
    distil = f"pretrain {model} --teacher=made-up --teacher-words=200 --tokens-per-user=20"
    stop = {"side_effect": KeyboardInterrupt}
    with mock.patch("fedpriv.nextword.teacher.Teacher", teacher):
        _command(f"{distil} --out=packed")
        with mock.patch.object(LstmFamily, "open_data", **stop), suppress(click.Abort):
            _command(f"{distil} --out=taught")
    pack = runpy.run_path(Path(__file__).parents[2] / "experiments/pack_public_start.py")["pack"]
    (start := Path("packed/start.safetensors")).write_bytes(pack(RunFolder("packed")))
    with (
        mock.patch.object(public_start, "SHIPPED", start),
        mock.patch.object(LstmFamily, "open_data", **stop),
        suppress(click.Abort),
    ):
        _command(f"simulate {run} --noise-multiplier=1 --public-start --out=started")


def _pack(folder, archive):
    with zipfile.ZipFile(archive, "x", zipfile.ZIP_DEFLATED) as file:
        for path in sorted(folder.rglob("*")):
            if path.is_file() and not path.name.endswith(_LEFT_OUT):
                content = path.read_bytes().replace(bytes(folder), _FOLDER)
                file.writestr(path.relative_to(folder).as_posix(), content)


def unpack(archive, folder):
    """Restore an archive's files as if they had been made in `folder`."""
    with zipfile.ZipFile(archive) as file:
        for name in file.namelist():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(file.read(name).replace(_FOLDER, bytes(folder)))


def _facts(line, archive):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        unpack(archive, Path.cwd())
        facts = json.loads(_command(line))
    return {name: facts[name] for name in USES[line]}


def main(archive, words):
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as folder:
        os.environ.update(FEDPRIV_CACHE=cache, FEDPRIV_STATE="state")
        with chdir(folder):
            _write_files()
            _pack(Path.cwd(), archive)
        lines = [line for line in USES if any(word in line for word in words or [""])]
        expected = {"uses": {line: _facts(line, archive) for line in lines}, "names": interface()}
    with zipfile.ZipFile(archive, "a", zipfile.ZIP_DEFLATED) as file:
        file.writestr("expected.json", json.dumps(expected, indent=1, sort_keys=True))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), sys.argv[2:])
