"""The browser's client computes what the Python device does."""

import json
import random
import sys
import unicodedata
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedpriv.data.origin import ReadOptions
from fedpriv.data.tokens import tokenize
from fedpriv.data.vocabulary import Vocabulary
from fedpriv.deploy.device.described_models import described_model
from fedpriv.deploy.device.own_data import OwnData
from fedpriv.deploy.fleet.notice import WANTED, write_tags
from fedpriv.deploy.page_files import PAGE_FILES
from fedpriv.nextword.model import WordLSTM
from fedpriv.nextword.predict import suggest
from fedpriv.nextword.shape import ModelShape
from fedpriv.privacy.clipping import ClippedSum, Clipping, user_weight
from fedpriv.runs.tasks.text.lstm_shape import describe_model
from fedpriv.training.hooks.spec import NO_HOOKS
from fedpriv.training.parameters import to_arrays
from fedpriv.training.recipe import Recipe

AWKWARD = [
    *("I’m", "can't", "'quoted'", "rock'n'roll", "GROẞ", "ΟΔΟΣ", "İstanbul", "ı", "ǅ", "ᏣᎳᎩ", "ꮳ"),  # noqa: RUF001
    *("ﬁne", "①", "x²", "３．１４", "3.14", "e.g.", "end.", "what?!", "a_b", "naïve", "e\u0301"),  # noqa: RUF001
    *(
        "&amp;amp;",
        "&lt;b&gt;",
        "&notit;",
        "&copy",
        "&#39;",
        "&#x1F600;",
        "a&#1;b",
        "&#128;",
        "&#0;",
    ),
    *(
        "&#xD800;",
        "&#99999999;",
        "&#xFFFE;",
        "&nope;",
        "&",
        "&#",
        "https://x.y/z?a=1).",
        "WWW.A.B,",
    ),
    *(
        "http://",
        "<user>",
        "<नमस्ते>",
        "<a b>",
        "नमस्ते।",
        "می\u200cخواهم؟",  # noqa: RUF001
        "你好。",
        "👩\u200d💻",
        "so\u00adft",
    ),
    *(
        "\r\n",
        "\r",
        "\n\n",
        "\t",
        "\x00",
        "\x1c",
        "\x85",
        "\u00a0",
        "\u2028",
        "\ufeff",
        "\ud800",
        " ",
    ),
]
WORDS = ["i", "want", "to", "go", "good", "home", "how", "are", "you", "don't"]
SHAPE = ModelShape(vocabulary=13, embedding=8, state=20, unroll=4, input_scale=3.0)
TEXT = "I want to go home. How are you?\nyou don't want to go zzz home today\n\n" * 3
RECIPE = Recipe(
    client_lr=0.5,
    batch_size=3,
    local_epochs=2,
    single_step=False,
    clipping=Clipping(100.0),
    clip_every_batch=False,
)


def test_the_same_tokens_on_awkward_text(in_node):
    rng = random.Random(0)
    texts = [*AWKWARD, *("".join(rng.choices(AWKWARD, k=rng.randint(2, 6))) for _ in range(3000))]
    found = in_node("given.map(library.tokenize)", texts)
    assert [text for text, own in zip(texts, found, strict=True) if own != tokenize(text)] == []


def test_the_same_tokens_for_every_long_established_character(in_node):
    # Node and Python know different versions of Unicode, which both include these.
    known = (chr(code) for code in range(sys.maxunicode))
    old = [c for c in known if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Co", "Cs")]
    texts = [f"a{c} {c}" for c in old if not "\u3400" < c < "\ud7a3" and c < "\U00020000"]
    found = in_node("given.map(library.tokenize)", texts)
    assert [text for text, own in zip(texts, found, strict=True) if own != tokenize(text)] == []


@pytest.fixture(scope="module")
def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return WordLSTM(SHAPE).eval()


@pytest.fixture(scope="module")
def model(network):
    description = json.loads(describe_model(SHAPE, Vocabulary(WORDS), 1, 41))
    return description | {"weights": SHAPE.layout.flatten(to_arrays(network), np.float32).tolist()}


WITH_MODEL = "{ ...given.model, weights: Float32Array.from(given.model.weights) }"


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"clipping": Clipping(0.1), "clip_every_batch": True, "l2_penalty": 0.3},
        {"clipping": Clipping(0.1, "per-layer"), "clip_every_batch": True},
        {"clipping": Clipping(0.1, "adaptive"), "single_step": True},
        {"clipping": Clipping(0.1, "none"), "single_step": True, "batch_size": None},
    ],
)
def test_the_same_update_up_to_rounding(in_node, model, tmp_path, changes):
    recipe, start = replace(RECIPE, **changes), np.array(model["weights"], np.float32)
    (path := tmp_path / "own.txt").write_text(TEXT)
    own = OwnData(paths=[path], options=ReadOptions(), user=None, cache=tmp_path / "cache")
    trainer = described_model(json.dumps(model)).trainer(own, NO_HOOKS)
    expected = ClippedSum(recipe.clipping, SHAPE.layout.sizes)
    expected.add(trainer.update(start, 0, recipe, np.random.default_rng(0)), 1)

    rng, asked = np.random.default_rng(0), vars(recipe) | vars(recipe.clipping) | {"weight_cap": 50}
    given = {"model": model, "text": TEXT, "orders": [rng.permutation(11).tolist() for _ in "ab"]}
    given["recipe"] = {k: v for k, v in asked.items() if v is not None and k != "clipping"}
    job = f"{{ ...given, model: {WITH_MODEL} }}"
    found = in_node(f"library.trainUpdate(kernel, {job}, () => given.orders.shift())", given)
    assert np.linalg.norm(found["update"] - expected.total) < 1e-5 * np.linalg.norm(expected.total)
    assert (found["weight"], found["within"]) == (user_weight(41, 50), expected.votes > 0)


def test_the_same_suggestions_and_completions(in_node, network, model):
    def ranked(text):
        return [word for word, _ in suggest(network, Vocabulary(WORDS), SHAPE.unroll, text, 10)]

    texts = [
        "",
        "I want ",
        "home. ",
        "a b c d e how are you don't want ",
        "i want to G",
        "you don'",
    ]
    found = in_node(
        f"given.texts.map((text) => library.suggest({WITH_MODEL}, text, 10))",
        {"model": model, "texts": texts},
    )
    assert found[:4] == list(map(ranked, texts[:4]))
    assert found[4:] == [[word for word in ranked("i want to") if word[0] == "g"], ["don't"]]


def test_a_vast_word_is_never_suggested(in_node, model):
    model = model | {"words": ["don" * 1000, *model["words"][1:]]}
    assert in_node(f"library.suggest({WITH_MODEL}, 'you don', 10)", {"model": model}) == ["don't"]


def test_the_same_tags(in_node):
    tags = write_tags({1: b"one", 2: b"two"}, [2], WANTED, "call", 5)
    check = "library.hasTag(given, new TextEncoder().encode(secret), 'wanted')"
    given = {"id": "call", "tags": tags}
    assert in_node(f"Promise.all(['one', 'two'].map((secret) => {check}))", given) == [False, True]


def test_no_instruction_gets_past_the_policy(in_node):
    policy = {"largestClipNorm": 1, "leastNoiseMultiplier": 0.5, "mostTurnsADay": 2, "mostTurns": 3}
    day, fine = 86_400_000, {"clipNorm": 1, "noiseMultiplier": 0.5}
    cases = [
        (fine, [-2 * day, 0], False),
        (fine | {"clipNorm": 1.1}, [], True),
        (fine | {"clipNorm": None}, [], True),
        (fine | {"noiseMultiplier": None}, [], True),
        (fine | {"noiseMultiplier": "much"}, [], True),
        (fine, [0, 9 * day], True),
        (fine, [-2 * day] * 3, True),
    ]
    refusals = (
        "given.cases.map(([turn, times]) => !!library.refusalOf(given.policy, turn, times, 0))"
    )
    assert in_node(refusals, {"policy": policy, "cases": cases}) == [case[2] for case in cases]


def test_it_keeps_to_the_limits_of_dp_ftrl_that_were_first_stated(in_node):
    program = """given.reduce((record, step) => {
        const limits = step ? [1, 99] : [3, 2];
        const asked = { id: "m", step, min_separation: limits[0], max_participations: limits[1] };
        try { return library.admit(record, asked); } catch { return record; }
    }, [])[0].steps"""
    assert in_node(program, [0, 0, 2, 3, 3, 9]) == [0, 3]


def test_the_page_is_under_a_megabyte(in_node):
    assert sum(path.stat().st_size for path in PAGE_FILES.iterdir()) < 1_000_000
