import math

import numpy as np
import pytest
import torch

from fedpriv.data.vocabulary import Vocabulary
from fedpriv.nextword.metrics import evaluate
from fedpriv.nextword.sequences import cut_sequences

VOCABULARY = Vocabulary(["a", "b", "c", "d", "e", "f"])  # ids 3 to 8


def sequences(*texts, unroll=4):
    return cut_sequences(VOCABULARY.pack(texts)[0], unroll)


def constant(logits):
    return lambda inputs: torch.tensor(logits).expand(*inputs.shape, -1)


def test_every_word_is_a_target_once_and_sentences_start_afresh():
    inputs, targets = sequences("a b. c", "zzz d")
    assert inputs.tolist() == [[2, 3, 2, 2], [1, 0, 0, 0]]
    assert targets.tolist() == [[3, 4, 5, 1], [6, 0, 0, 0]]


def test_prediction_uses_the_same_inputs_as_training():
    assert VOCABULARY.context("a b. c") == [2, 3, 2, 5]
    assert VOCABULARY.context("a!") == [2, 2]
    assert VOCABULARY.context("") == [2]


def test_unknown_words_are_always_wrong_and_padding_is_not_counted():
    chances = np.array([0.2, 0.3, 0.01, 0.2, 0.1, 0.08, 0.06, 0.03, 0.02])
    scores = evaluate(constant(np.log(chances)), sequences("a c c e f zzz zzz zzz zzz zzz"))
    likelihood = 0.2 * 0.08**2 * 0.03 * 0.02 * 0.3**5
    assert scores == pytest.approx(
        {
            "top1": 0.1,
            "top3": 0.3,
            "top5": 0.4,
            "baseline_top1": 0.2,
            "perplexity": likelihood**-0.1,
        }
    )


@pytest.mark.parametrize("logit", [0.0, math.nan])
def test_a_model_without_an_opinion_scores_nothing(logit):
    assert evaluate(constant([logit] * 9), sequences("a b c"))["top5"] == 0


def test_head_words_are_those_most_frequent_among_the_targets():
    # Word i is a target 120 - i times. The model prefers words 0 to 2, 20 to 23, 70, 71 and 110.
    targets = np.repeat(np.arange(120), 120 - np.arange(120)).reshape(-1, 10) + 3
    logits = np.zeros(123)
    logits[np.array([0, 1, 2, 20, 21, 22, 23, 70, 71, 110]) + 3] = 1
    logits[:3] = 5  # special tokens are never suggested
    scores = evaluate(constant(logits), (targets, targets), head_words=True)
    assert [scores[f"head{k}"] for k in (10, 50, 100)] == [3, 7, 9]
