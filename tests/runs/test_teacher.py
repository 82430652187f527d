"""`pretrain --teacher`, with a tiny Llama of random weights that the tests make."""

import json
import runpy
import sys
from collections import Counter
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import fedpriv
from fedpriv.data.vocabulary import Vocabulary
from fedpriv.nextword import teacher as teachers
from fedpriv.nextword.teacher import Teacher
from fedpriv.runs.public import generation
from fedpriv.runs.public.prompts import BUILT_IN, read_prompts
from fedpriv.runs.public.rounds import PublicRounds
from fedpriv.runs.store import public_start
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.generated import DRAWS, Batch, append_batch
from fedpriv.runs.tasks.defaults import complete
from fedpriv.runs.tasks.text.data import TextReader
from fedpriv.runs.tasks.text.models import Lstm

pytestmark = pytest.mark.usefixtures("blank_figures", "small_batches")

WORDS = ["what", "is", "your", "name", "i", "want", "to", "go", "home", "don"]
TOKENS = ["?", "\n", "Ana:", "Ben:", "'t", *(f"\u2581{word}" for word in WORDS)]
CHAT = "Ana: what is your name\nBen: i want to go home"


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(teachers, "_CONTINUATIONS", 8)
    monkeypatch.setattr(teachers, "_NEW_TOKENS", 16)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder, ids = tmp_path_factory.mktemp("llama"), {token: i for i, token in enumerate(TOKENS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "?"))
    words.normalizer = tokenizers.normalizers.Replace(" ", "\u2581")
    pieces = tokenizers.Regex("\n|\u2581?[^\n\u2581]+")
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split(pieces, "isolated")
    words.decoder = tokenizers.decoders.Metaspace()
    transformers.TokenizersBackend(tokenizer_object=words, eos_token="?").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(ids), num_hidden_layers=1, max_position_embeddings=90, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def distil(cli, flags, llama):
    small = {"vocabulary_size": 300, "embedding_size": 8, "state_size": 12, "tokens_per_user": 40}
    usual = {"teacher": llama, "teacher_words": 250, "rounds": 2, "workers": 0, "seed": 0, **small}
    return lambda **changes: cli("pretrain", *flags(usual | {"out": "taught"} | changes), "--json")


def batches(folder="taught"):
    return [json.loads(line) for line in Path(folder, "generated.jsonl").read_text().splitlines()]


def test_the_teacher_writes_until_there_are_enough_words_and_its_text_is_labelled(distil, llama):
    status, out, err = distil()
    assert status == 0, err
    counts = [batch["words"] for batch in batches()]
    assert sum(counts[:-1]) < 250 <= sum(counts) == json.loads(out)["generated_words"]
    assert {batch["generated_by"] for batch in batches()} == {llama}
    assert "Generated words 250/250" in err
    assert "scores are on generated text" in json.loads(out)["notes"][0]


def test_the_model_learns_the_teachers_words(distil, cli):
    facts = json.loads(distil(rounds=40, embedding_size=32)[1])
    assert facts["perplexity"] < 30  # guessing among all of the words has 303
    suggestions = json.loads(cli("predict", "taught", "thank you", "--json")[1])["suggestions"]
    assert suggestions[0] in WORDS


def test_speakers_take_turns_and_stay_out_of_the_text(llama, monkeypatch):
    teacher, read = Teacher(llama, [CHAT], "en"), []
    said = ["go", "home", "\n", "is", "i", "want", "?", "is", "to", "go", "don", "'t", *["go"] * 4]
    script = (TOKENS.index(f"\u2581{word}" if word in WORDS else word) for word in said)
    likeliest = lambda _: (torch.zeros(8, 1), torch.full((8, 1), next(script)))  # noqa: E731
    monkeypatch.setattr(teachers, "_likeliest", likeliest)
    forward = teacher._forward
    monkeypatch.setattr(teacher, "_forward", lambda n, t, c: read.extend(t[0]) or forward(n, t, c))
    text, draws = teacher.continuations(CHAT, seed=0, draws=1)
    assert text == "\n".join(["go home\ni want\nto go don't go go go"] * 8)
    assert draws[:7] == ["go go", "home home", "i i", "want want", "to to", "go go", "don don"]
    assert [TOKENS[i] for i in read if ":" in TOKENS[i]] == ["Ana:", "Ben:", "Ana:", "Ben:", "Ana:"]


def test_the_targets_are_the_drawn_tokens_completed_to_words(tmp_path):
    def entry(own, *drawn):
        return " ".join([own, *drawn * (DRAWS // len(drawn))])

    folder, words = RunFolder(tmp_path), Vocabulary(["i", "don't", "go", "you", "stay"])
    draws = [entry("I", "You"), entry("don", "go", "zebra"), "", entry("go", "don")]
    for user, text, own in (("a", "I don't. Stay go", draws), ("b", "you go", [])):
        append_batch(
            folder.generated, Batch(generated_by="", user=user, words=1, text=text, draws=own)
        )
    users = TextReader(Lstm(complete({"unroll": 4})), words, lambda _: None).read_generated(folder)
    passages = users.everyone().data
    found = Counter(tuple(map(words.spell, targets[0].tolist())) for _, targets in passages)
    assert found[("you", "go", None, None)] == DRAWS  # without draws, and padded
    assert {targets[:3] for targets in found if targets[2]} == {
        ("you", "go", "stay"),
        ("you", None, "stay"),
    }
    assert {targets[3] for targets in found if targets[2]} == {"don't", None}  # or "don" by itself
    assert len({inputs.tobytes() for inputs, _ in passages}) == 2


def test_by_default_the_rounds_take_each_draw_once():
    settings = complete({"teacher": "any", "teacher_words": 1600}, pretraining=True)
    assert settings.public.public_rounds == 1600 * 16 // (8 * 320)


def test_a_network_that_8_bits_would_spoil_is_left_as_it_is(llama, monkeypatch):
    assert type(Teacher(llama, [CHAT], "en")._fast_network.lm_head) is not torch.nn.Linear
    monkeypatch.setattr(teachers, "_MOST_DIVERGENCE", -1.0)
    assert type(Teacher(llama, [CHAT], "en")._fast_network.lm_head) is torch.nn.Linear


def test_a_crash_during_generation_resumes_to_the_same_model(distil, cli, crash, tmp_path):
    (prompts := tmp_path / "mine.txt").write_text("what is\ni want to\n")
    distil(teacher_prompts=prompts, out="whole")
    assert crash(generation, "append_batch", 2, lambda: distil(teacher_prompts=prompts))
    with Path("taught/generated.jsonl").open("a") as file:
        file.write('{"version": 1, "gen')
    prompts.unlink()
    assert cli("pretrain", "--resume", "--workers=0", "--out=taught")[0] == 0
    assert batches() == batches("whole")
    assert RunFolder("taught").model.read_bytes() == RunFolder("whole").model.read_bytes()


def test_a_failure_after_generation_keeps_the_text_and_needs_no_teacher(distil, cli, monkeypatch):
    def refuse(*_):
        raise fedpriv.InputError("no")

    with monkeypatch.context() as patch:
        patch.setattr(PublicRounds, "__init__", refuse)
        assert distil()[0] == 2
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert cli("pretrain", "--resume", "--workers=0", "--out=taught")[0] == 0


def test_later_runs_name_the_teacher_and_its_prompts(distil, tiny, llama, tmp_path):
    (prompts := tmp_path / "mine.txt").write_text(CHAT)
    distil(teacher_prompts=prompts)
    fedpriv.simulate(**tiny, init="taught", out="first")
    statement = fedpriv.simulate(**tiny, init="first", out="second").statement()
    note = statement.caveat_notes[statement.caveats.index("generated")]
    assert f"{llama} generated from the prompts in {prompts}" in note
    assert "The teacher's training data and its prompts are public." in statement.assumptions


def test_an_analysis_measures_on_the_generated_text(distil, cli, monkeypatch):
    distil()
    monkeypatch.setitem(sys.modules, "chitchat_dataset", None)
    status, _, err = cli("analyze", "spectrum", "taught", "--updates=4", "--workers=0", "--out=b")
    assert status == 0, err


def test_a_pretraining_packs_into_a_public_start(distil, tiny, tmp_path, monkeypatch):
    distil()
    script = runpy.run_path(Path(__file__).parents[2] / "experiments/pack_public_start.py")
    (packed := tmp_path / "start.safetensors").write_bytes(script["pack"](RunFolder("taught")))
    monkeypatch.setattr(public_start, "SHIPPED", packed)
    shipped = fedpriv.simulate(**tiny, public_start=True, seed=1)
    assert shipped.metrics == fedpriv.simulate(**tiny, init="taught", seed=1).metrics


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": "chat.txt"}, "leave out --data"),
        ({"language": "de"}, "prompts are English"),
        ({"model": "any"}, "belongs to the LSTM"),
        ({"vocabulary": "absent.txt"}, "no such file"),
        ({"held_out": 0, "public_patience": 2}, "plateau"),
        ({"teacher": "."}, "--teacher needs the id or folder"),
        ({"teacher_prompts": "absent.txt"}, "no such file"),
        ({"teacher_prompts": "long.txt"}, "reads at most 90"),
    ],
)
def test_bad_settings_are_refused_before_any_generation(distil, changes, message):
    Path("long.txt").write_text("go home " * 50)
    status, _, err = distil(**changes)
    assert (status, Path("taught").exists()) == (2, False)
    assert message in " ".join(err.split())


def test_only_pretrain_takes_a_teacher(tiny):
    with pytest.raises(fedpriv.InputError, match="Only 'fedpriv pretrain'"):
        fedpriv.simulate(**tiny, teacher="any")


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        (b"one\ntwo\n", ["one", "two"]),
        (b"\xef\xbb\xbfA: one\r\nB: two\r\n \r\n\r\nthree\r\n\r\n", ["A: one\nB: two", "three"]),
        ("caf\u00e9\n".encode("utf-16"), ["caf\u00e9"]),
    ],
)
def test_prompts_are_paragraphs_or_else_lines(tmp_path, content, prompts):
    (tmp_path / "prompts").write_bytes(content)
    assert read_prompts(tmp_path / "prompts") == prompts


@pytest.mark.parametrize(
    ("content", "message"),
    [(" \n", "empty"), ("go " * 700, "limit is 2,000"), ("go\n" * 400_000, "fewer prompts")],
    ids=["empty", "long", "many"],
)
def test_unfit_prompts_are_refused(tmp_path, content, message):
    (tmp_path / "prompts").write_text(content)
    with pytest.raises(fedpriv.InputError, match=message):
        read_prompts(tmp_path / "prompts")


def test_the_built_in_prompts_are_chats_of_two_lines():
    assert {prompt.count("\nB: ") for prompt in read_prompts(BUILT_IN)} == {1}
