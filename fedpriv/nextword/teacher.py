"""A Hugging Face causal language model that writes text for the LSTM to learn from."""

import inspect
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import nn

from fedpriv.data.tokens import BREAK, tokenize
from fedpriv.errors import InputError
from fedpriv.nextword.pretrained import WORD_STARTS, load_network, loading

# Small models drift off the subject in longer continuations, and each token costs more.
_CONTINUATIONS, _NEW_TOKENS = 64, 56
_TEMPERATURE, _TOP_K = 0.8, 64
_MOST_DIVERGENCE = 0.5  # nats a token, between the 8-bit network and the real one
_SPEAKER = re.compile(r"^\w[\w ]{0,19}:(?= |$)", re.MULTILINE)


class Generated(NamedTuple):
    """Lines of text, and the teacher's distribution at each of their words.

    An entry of `draws` has the word's own first token, and then independent draws of what the
    teacher might have begun it with, with spaces between. It is empty if no space led the word.
    """

    text: str
    draws: list[str]


class _Step(NamedTuple):
    token: int
    draws: list[int]


class Teacher:
    """Continues prompts line by line, on the CPU."""

    def __init__(self, name: str, prompts: Sequence[str], language: str) -> None:
        """Load the model, and refuse it if it cannot continue these prompts."""
        with loading(name, "teacher") as library:
            self._tokenizer = library.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self._language, self._network = language, load_network(name, "teacher")
        arguments = inspect.signature(self._network.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"
        if self._cache_name not in arguments:
            raise InputError(f"{name} keeps no attention cache; give a transformer as `teacher`.")
        self._require_room(name, prompts)
        self._fast_network = self._quantized(self._opened(prompts[0]))
        ids = list(range(len(self._tokenizer)))
        spellings = self._tokenizer.batch_decode([[i] for i in ids])
        self._line_ends = {i for i in ids if "\n" in spellings[i]}
        self._line_ends |= set(self._tokenizer.all_special_ids)
        self._word_starts: dict[int, str] = {
            i: spellings[i].strip()
            for i, token in enumerate(self._tokenizer.convert_ids_to_tokens(ids))
            if (token or "").startswith(WORD_STARTS) and re.fullmatch(r" ?[^\W_]\S*", spellings[i])
        }
        self._starts_word = torch.tensor([i in self._word_starts for i in ids])

    def continuations(self, prompt: str, seed: int, draws: int) -> Generated:
        """Return a batch of sampled continuations, without the prompt or the speakers' names.

        If the prompt's lines begin with speakers ("Ana: ..."), they go on taking turns.
        """
        # Each has its own stream, so that the text does not depend on the number of draws.
        for_text, for_draws = (torch.Generator().manual_seed(s) for s in (seed, seed + 2**31))
        openings = self._openings(prompt)
        drafts = [_Draft(openings, self._line_ends) for _ in range(_CONTINUATIONS)]
        # A text's first token has huge activations, which would leave the rest too few of 8 bits.
        logits, cache = self._forward(self._network, [self._opened(prompt)], None)
        cache.reorder_cache(torch.zeros(len(drafts), dtype=torch.long))  # one copy for each
        logits = logits[:, -1:].expand(len(drafts), -1, -1)
        for left in reversed(range(_NEW_TOKENS)):
            best, tokens = _likeliest(logits[:, -1])
            sampled = _sample(best / _TEMPERATURE, tokens, 1, for_text)
            # The targets keep the teacher's own temperature, and need no more precision than this.
            of_words = best.half().float().masked_fill(~self._starts_word[tokens], -1e4)
            drawn = _sample(of_words, tokens, draws, for_draws)
            steps = (_Step(token, others) for [token], others in zip(sampled, drawn, strict=True))
            following = [[draft.take(step)] for draft, step in zip(drafts, steps, strict=True)]
            if left:
                logits, cache = self._forward(self._fast_network, following, cache)
        lines = [
            self._line(steps, is_whole=steps is not draft.lines[-1])
            for draft in drafts
            for steps in draft.lines
        ]
        text = "\n".join(line.text for line in lines if line.text)
        return Generated(text, [entry for line in lines for entry in line.draws])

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
    def _forward(
        self, network: nn.Module, tokens: list[list[int]], cache: Any
    ) -> tuple[torch.Tensor, Any]:
        output = network(torch.tensor(tokens), use_cache=True, **{self._cache_name: cache})
        return output.logits[..., : len(self._tokenizer)], output[self._cache_name]

    def _quantized(self, probe: list[int]) -> Any:
        """Return the network with 8-bit linear layers, which write nearly twice as fast.

        It stays as it is if this PyTorch or this architecture has no such layers, or if they would
        change its predictions on the second half of the probe too much.
        """

        def predictions(network: nn.Module) -> torch.Tensor:
            half = (len(probe) + 1) // 2
            cache = self._forward(self._network, [probe[:half]], None)[1]
            return self._forward(network, [probe[half:]], cache)[0][0].log_softmax(1)

        try:
            with warnings.catch_warnings(action="ignore"):  # PyTorch is moving it to torchao
                from torch.ao.quantization import per_channel_dynamic_qconfig, quantize_dynamic

                small = quantize_dynamic(self._network, {nn.Linear: per_channel_dynamic_qconfig})
            rounded, exact = predictions(small), predictions(self._network)
        except (ImportError, RuntimeError, AttributeError, TypeError):
            return self._network
        divergence = nn.functional.kl_div(rounded, exact, reduction="batchmean", log_target=True)
        return small if divergence < _MOST_DIVERGENCE else self._network

    def _line(self, steps: list[_Step], *, is_whole: bool) -> Generated:
        tokens = [step.token for step in steps]
        text = self._tokenizer.decode(tokens).strip()
        if not is_whole:
            text = text.rpartition(" ")[0]  # its last word may be cut short
        by_word = {}
        for place, step in enumerate(steps):
            if step.token in self._word_starts:
                word = self._count_words(self._tokenizer.decode(tokens[:place]))
                by_word[word] = " ".join(self._word_starts[t] for t in (step.token, *step.draws))
        return Generated(text, [by_word.get(word, "") for word in range(self._count_words(text))])

    def _count_words(self, text: str) -> int:
        return sum(token != BREAK for token in tokenize(text, self._language))


class _Draft:
    """One continuation. Where the teacher ends a line, it is given the next line's opening."""

    def __init__(self, openings: list[list[int]], line_ends: set[int]) -> None:
        self.lines: list[list[_Step]] = [[]]
        self._openings, self._line_ends = cycle(openings[1:] + openings[:1]), line_ends
        self._forced: Iterator[int] = iter(())

    def take(self, step: _Step) -> int:
        """Return the token that the teacher reads next."""
        if (forced := next(self._forced, None)) is not None:
            return forced
        if step.token not in self._line_ends:
            self.lines[-1].append(step)
            return step.token
        self.lines.append([])
        self._forced = iter(next(self._openings))
        return next(self._forced, step.token)  # some tokenisers drop line breaks


def _likeliest(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    best, tokens = logits.topk(min(_TOP_K, logits.shape[1]))
    return best, tokens


def _sample(
    logits: torch.Tensor, tokens: torch.Tensor, count: int, generator: torch.Generator
) -> list[list[int]]:
    """Return so many independent draws from each row's tokens."""
    choices = torch.multinomial(
        logits.softmax(1), count, replacement=count > 1, generator=generator
    )
    drawn: list[list[int]] = tokens.gather(1, choices).tolist()
    return drawn
