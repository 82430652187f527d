"""A Hugging Face causal language model as the next-word model, whole or with LoRA."""

import hashlib
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fedpriv.data.vocabulary import FIRST_WORD, SENTENCE_START, Packed, pack_ids
from fedpriv.errors import InputError

WORD_STARTS = ("\u0120", "\u2581")  # how byte-level and SentencePiece tokenisers spell a space
# A relative change in the logits that counts as none: mixtures of experts round by the batch.
_ROUNDING = 1e-4


@contextmanager
def loading(name: str, setting: str = "model") -> Iterator[Any]:
    """Yield the `transformers` module, and turn import and loading errors into InputError."""
    try:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        yield transformers
    except InputError:
        raise
    except ImportError as error:
        raise InputError(
            f"`{setting}` needs an extra ({error}). In fedpriv's checkout, run: "
            "pip install '.[transformers]'"
        ) from error
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load {name} ({' '.join(str(error).split())[:300]}). `{setting}` needs the id "
            "or folder of a causal language model with safetensors weights and no code of its own."
        ) from error


class Subwords:
    """A pretrained tokeniser as an encoder: its token i has the id FIRST_WORD + i."""

    def __init__(self, name: str) -> None:
        with loading(name) as library:
            self._tokenizer = library.AutoTokenizer.from_pretrained(name, trust_remote_code=False)

    def __len__(self) -> int:
        return FIRST_WORD + len(self._tokenizer)

    @property
    def start_token(self) -> int:
        """The model's own token for the start of a text."""
        candidates = (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id)
        return next((token for token in candidates if token is not None), 0)

    def identity(self) -> str:
        """Return a hash of the tokeniser's whole definition."""
        return hashlib.sha256(self._tokenizer.backend_tokenizer.to_str().encode()).hexdigest()

    def pack(self, texts: Sequence[str]) -> Packed:
        """Return the texts' packed tokens, joined, and the number of tokens in each text."""
        contexts = self._encode([text.strip() for text in texts])
        ends = np.cumsum([0, *map(len, contexts)]).tolist()
        return pack_ids(np.concatenate(contexts, dtype=np.int64), ends)

    def context(self, text: str) -> list[int]:
        """Return the inputs that the model would see in training, up to the token after `text`."""
        return self._encode([text.strip()])[0]

    def spell(self, word: int) -> str | None:
        """Return the token's text if it starts a word."""
        if not FIRST_WORD <= word < len(self):
            return None
        text = str(self._tokenizer.decode([word - FIRST_WORD])).strip()
        token = self._tokenizer.convert_ids_to_tokens(word - FIRST_WORD)
        return text if token.startswith(WORD_STARTS) and text[:1].isalnum() else None

    def save_pretrained(self, folder: Path) -> None:
        """Write the tokeniser's own files."""
        self._tokenizer.save_pretrained(folder)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        clean = [text.encode(errors="replace").decode() for text in texts]  # no lone surrogates
        encoded = self._tokenizer(clean, add_special_tokens=False, split_special_tokens=True)
        return [[SENTENCE_START, *(FIRST_WORD + i for i in ids)] for ids in encoded["input_ids"]]


class CausalLM(nn.Module):
    """Maps our ids to logits over our ids. `network` is the Hugging Face or peft model itself."""

    def __init__(self, name: str, lora_rank: int | None, unroll: int) -> None:
        super().__init__()
        self._name, self._has_adapters = name, lora_rank is not None
        self.start_token = Subwords(name).start_token
        network = load_network(name)
        with loading(name), warnings.catch_warnings(action="ignore"):
            if lora_rank is not None:
                from peft import LoraConfig, get_peft_model

                lora = LoraConfig(
                    r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear"
                )
                network = get_peft_model(network, lora)
        if unroll > (longest := getattr(network.config, "max_position_embeddings", unroll)):
            raise InputError(f"`unroll` is {unroll}, but {name} reads at most {longest} tokens.")
        self.network = network

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Map ids [sequences, time] to logits. Padding comes last, so nothing attends to it."""
        tokens = torch.where(inputs < FIRST_WORD, self.start_token, inputs - FIRST_WORD).long()
        logits = self.network(input_ids=tokens, use_cache=False).logits
        return nn.functional.pad(logits, (FIRST_WORD, 0), value=-math.inf)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        """Return what training changes; the frozen weights come from the pretrained model."""
        return {name: p.detach() for name, p in self.named_parameters() if p.requires_grad}

    def save_pretrained(self, folder: Path) -> None:
        """Write the adapters as peft loads them, or else the whole model, and the tokeniser."""
        # The embeddings never change, which peft would otherwise ask the Hub to confirm.
        options = {"save_embedding_layers": False} if self._has_adapters else {}
        self.network.save_pretrained(folder, **options)
        Subwords(self._name).save_pretrained(folder)


def load_network(name: str, setting: str = "model") -> Any:
    """Return the whole causal language model that a setting names, without running its code."""
    with loading(name, setting) as library, warnings.catch_warnings(action="ignore"):
        network, report = library.AutoModelForCausalLM.from_pretrained(
            name,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are in the report
        )
        _require_causal(name, network, setting)
        _require_complete(name, report, setting)
    return network


def _require_causal(name: str, network: nn.Module, setting: str) -> None:
    """Refuse a model whose predictions change with the tokens that come after them."""
    with torch.no_grad():
        first, second = (
            network(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
            for tokens in ([2, 3, 4, 5], [2, 3, 6, 7])
        )
    before, after = (float(part.norm()) for part in (first - second).split(2))
    if before > _ROUNDING * after:
        raise InputError(
            f"{name} looks at later tokens, as BERT and other encoders do, so it would see the "
            f"words that it has to predict. Give a causal language model as `{setting}`, such as "
            "distilbert/distilgpt2."
        )


def _require_complete(name: str, report: dict[str, Any], setting: str) -> None:
    """Refuse a checkpoint that leaves weights to be drawn at random, anew at every load."""
    mismatched = [key for key, *_ in report["mismatched_keys"]]
    lacking = sorted({*report["missing_keys"], *mismatched})
    if lacking:
        raise InputError(
            f"{name} lacks {len(lacking)} of its language model's weights, such as {lacking[0]}, "
            f"which would be random at every load. Give as `{setting}` a checkpoint that was "
            "saved whole, with its language-model head."
        )
