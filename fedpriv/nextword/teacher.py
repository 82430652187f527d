"""A Hugging Face causal language model that writes text for the LSTM to learn from."""

import inspect
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

import torch
from torch import nn

from fedpriv.errors import InputError
from fedpriv.nextword.pretrained import load_network, loading

# Small models drift off the subject in longer continuations, and each token costs more.
_CONTINUATIONS, _NEW_TOKENS = 64, 56
_TEMPERATURE, _TOP_K = 0.8, 64
_MOST_DIVERGENCE = 0.5  # nats a token, between the 8-bit network and the real one
_SPEAKER = re.compile(r"^\w[\w ]{0,19}:(?= |$)", re.MULTILINE)


class Teacher:
    """Continues prompts line by line, on the CPU."""

    def __init__(self, name: str, prompts: Sequence[str]) -> None:
        """Load the model, and refuse it if it cannot continue these prompts."""
        with loading(name, "teacher") as library:
            self._tokenizer = library.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self._network = load_network(name, "teacher")
        self._require_room(name, prompts)
        self._network = _quantized(self._network, torch.tensor([self._opened(prompts[0])]))
        arguments = inspect.signature(self._network.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"
        if self._cache_name not in arguments:
            raise InputError(f"{name} keeps no attention cache; give a transformer as `teacher`.")
        spellings = self._tokenizer.batch_decode([[i] for i in range(len(self._tokenizer))])
        self._line_ends = {i for i, spelt in enumerate(spellings) if "\n" in spelt}
        self._line_ends |= set(self._tokenizer.all_special_ids)

    def continuations(self, prompt: str, seed: int) -> list[str]:
        """Return a batch of sampled continuations, without the prompt or the speakers' names.

        If the prompt's lines begin with speakers ("Ana: ..."), they go on taking turns.
        """
        generator = torch.Generator().manual_seed(seed)
        openings = self._openings(prompt)
        drafts = [_Draft(openings, self._line_ends) for _ in range(_CONTINUATIONS)]
        logits, cache = self._forward([self._opened(prompt)], None)
        cache.reorder_cache(torch.zeros(len(drafts), dtype=torch.long))  # one copy for each
        logits = logits.expand(len(drafts), -1)
        for left in reversed(range(_NEW_TOKENS)):
            sampled = _sample(logits, generator)
            tokens = [[draft.take(token)] for draft, token in zip(drafts, sampled, strict=True)]
            if left:
                logits, cache = self._forward(tokens, cache)
        return [self._text(draft) for draft in drafts]

    def _openings(self, prompt: str) -> list[list[int]]:
        """Return the tokens that begin the next lines in turn: a line break, and any speaker."""
        speakers = _SPEAKER.findall(prompt)[-2:] or [""]
        return [self._tokenizer.encode(f"\n{who}", add_special_tokens=False) for who in speakers]

    def _opened(self, prompt: str) -> list[int]:
        return [*self._tokenizer.encode(prompt), *self._openings(prompt)[0]]

    def _require_room(self, name: str, prompts: Sequence[str]) -> None:
        most = getattr(self._network.config, "max_position_embeddings", math.inf)
        for number, prompt in enumerate(prompts, start=1):
            if (needed := len(self._opened(prompt)) + _NEW_TOKENS) > most:
                raise InputError(
                    f"Prompt {number:,} and its continuation take {needed:,} tokens, but {name} "
                    f"reads at most {most:,}. Give shorter `teacher_prompts`, or another `teacher`."
                )

    @torch.no_grad()
    def _forward(self, tokens: list[list[int]], cache: Any) -> tuple[torch.Tensor, Any]:
        output = self._network(torch.tensor(tokens), use_cache=True, **{self._cache_name: cache})
        return output.logits[:, -1, : len(self._tokenizer)], output[self._cache_name]

    def _text(self, draft: "_Draft") -> str:
        *whole, last = (self._tokenizer.decode(line).strip() for line in draft.lines)
        last = last.rpartition(" ")[0]  # its last word may be cut short
        return "\n".join(line for line in (*whole, last) if line)


class _Draft:
    """One continuation. Where the teacher ends a line, it is given the next line's opening."""

    def __init__(self, openings: list[list[int]], line_ends: set[int]) -> None:
        self.lines: list[list[int]] = [[]]
        self._openings, self._line_ends = cycle(openings[1:] + openings[:1]), line_ends
        self._forced: Iterator[int] = iter(())

    def take(self, sampled: int) -> int:
        """Return the token that the teacher reads next."""
        if (forced := next(self._forced, None)) is not None:
            return forced
        if sampled not in self._line_ends:
            self.lines[-1].append(sampled)
            return sampled
        self.lines.append([])
        self._forced = iter(next(self._openings))
        return next(self._forced, sampled)  # some tokenisers drop line breaks


def _sample(logits: torch.Tensor, generator: torch.Generator) -> list[int]:
    best, tokens = logits.topk(min(_TOP_K, logits.shape[1]))
    choices = torch.multinomial((best / _TEMPERATURE).softmax(1), 1, generator=generator)
    sampled: list[int] = tokens.gather(1, choices).flatten().tolist()
    return sampled


@torch.no_grad()
def _quantized(network: nn.Module, probe: torch.Tensor) -> nn.Module:
    """Return the network with 8-bit linear layers, which write nearly twice as fast.

    It stays as it is if this PyTorch or this architecture has no such layers, or if they would
    change its predictions on the probe too much.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch is moving this to another package
            from torch.ao.quantization import per_channel_dynamic_qconfig, quantize_dynamic

            small: nn.Module = quantize_dynamic(network, {nn.Linear: per_channel_dynamic_qconfig})
        rounded = small(probe).logits[0].log_softmax(1)
    except (ImportError, RuntimeError, AttributeError, TypeError):
        return network
    exact = network(probe).logits[0].log_softmax(1)
    divergence = nn.functional.kl_div(rounded, exact, reduction="batchmean", log_target=True)
    return small if divergence < _MOST_DIVERGENCE else network
