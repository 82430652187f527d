"""SST-2 (Socher et al. 2013) as mask prediction, with one sentence a user, after Li et al. (2022).

The data are `stanfordnlp/sst2` from the Hub, or else sst2_train.tsv and sst2_dev.tsv in the folder
that the variable SST2 names. A twentieth of the training sentences play the public users.
"""

import csv
import os
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import fedpriv

MODEL = "distilbert/distilroberta-base"
TEMPLATE, ANSWERS = "{} It was <mask>.", (" terrible", " great")
_MASK = -3  # its position, before the full stop and the end of the text
TUNED = ("query.weight", "value.weight")
_VALIDATION, _PUBLIC_SHARE = 400, 0.05

Example = tuple[torch.Tensor, torch.Tensor]  # token ids [1, length], and the label [1]


@cache
def _pretrained() -> tuple[Any, Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    network = transformers.AutoModelForMaskedLM.from_pretrained(MODEL, use_safetensors=True)
    return network.eval().requires_grad_(False), transformers.AutoTokenizer.from_pretrained(MODEL)


class Prompted(nn.Module):
    """Holds only the tuned matrices, since every user gets a copy. The rest is never written."""

    def __init__(self) -> None:
        super().__init__()
        network, tokenizer = _pretrained()
        weights = {n: w for n, w in network.roberta.named_parameters() if n.endswith(TUNED)}
        self.names = list(weights)
        self.tuned = nn.ParameterList(nn.Parameter(w.clone()) for w in weights.values())
        self.answers = [tokenizer.encode(word, add_special_tokens=False)[0] for word in ANSWERS]

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Return the two answers' logits at the mask."""
        network, _ = _pretrained()
        weights = dict(zip(self.names, self.tuned, strict=True))
        states = torch.func.functional_call(network.roberta, weights, (ids,))[0]
        head = network.lm_head
        hidden = head.layer_norm(nn.functional.gelu(head.dense(states[:, _MASK])))
        return nn.functional.linear(
            hidden, head.decoder.weight[self.answers], head.decoder.bias[self.answers]
        )


class Sentences(Sequence[Example]):
    """Labelled sentences, each tokenised when it is asked for."""

    def __init__(self, rows: list[tuple[str, int]]) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, user: Any) -> Any:
        sentence, label = self._rows[user]
        ids = _pretrained()[1].encode(TEMPLATE.format(sentence.strip()))
        return torch.tensor([ids]), torch.tensor([label])


def _read(split: str) -> list[tuple[str, int]]:
    if folder := os.environ.get("SST2"):
        path = Path(folder, f"sst2_{'dev' if split == 'validation' else split}.tsv")
        with path.open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    else:
        import datasets

        rows = list(datasets.load_dataset("stanfordnlp/sst2", split=split))
    return [(row["sentence"], int(row["label"])) for row in rows]


def _loss(model: nn.Module, batch: Example) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def _evaluate(sentences: Sentences, model: nn.Module) -> dict[str, float]:
    by_length: dict[int, list[Example]] = {}
    for example in sentences:
        by_length.setdefault(example[0].shape[1], []).append(example)
    batches = [[torch.cat(side) for side in zip(*same, strict=True)] for same in by_length.values()]
    logits = torch.cat([model(ids) for ids, _ in batches])
    labels = torch.cat([labels for _, labels in batches])
    return {
        "accuracy": float((logits.argmax(dim=1) == labels).double().mean()),
        "loss": float(nn.functional.cross_entropy(logits, labels)),
    }


def task(*, tuning: bool = False) -> fedpriv.Task:
    """Return the task that is scored on SST-2's development set."""
    rows = _read("train")
    rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]
    private = _VALIDATION + round(_PUBLIC_SHARE * len(rows))
    scored = rows[:_VALIDATION] if tuning else _read("validation")
    return fedpriv.Task(
        model=Prompted,
        data=Sentences(rows[private:]),
        loss=_loss,
        evaluate=partial(_evaluate, Sentences(scored)),
        public=Sentences(rows[_VALIDATION:private]),
    )


def tuning_task() -> fedpriv.Task:
    """Return the task that is scored on training sentences which no run trains on."""
    return task(tuning=True)
