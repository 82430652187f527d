"""Hugging Face models, on a tiny GPT-2 with random weights that the tests make."""

import json
import math

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import fedpriv
from fedpriv.nextword.metrics import evaluate
from fedpriv.nextword.pretrained import CausalLM, Subwords
from fedpriv.nextword.sequences import cut_sequences


@pytest.fixture(scope="module")
def gpt(tmp_path_factory, corpus):
    folder, pieces = tmp_path_factory.mktemp("gpt"), tokenizers.ByteLevelBPETokenizer()
    texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
    pieces.train_from_iterator(texts, 320, special_tokens=["<|end|>"], show_progress=False)
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=pieces._tokenizer, eos_token="<|end|>"
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.2}
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **sizes
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.fixture
def settings(gpt, corpus, tmp_path):
    learning = {"rounds": 20, "server_lr": 0.03, "noise_multiplier": 0.1, "users_per_round": 4}
    return learning | {
        "model": gpt,
        "data": corpus,
        "workers": 0,
        "seed": 0,
        "out": tmp_path / "run",
    }


def test_perplexity_is_the_librarys_own(gpt):
    text = "thank you very much"
    ids = torch.tensor([[0, *transformers.AutoTokenizer.from_pretrained(gpt)(text)["input_ids"]]])
    loss = transformers.AutoModelForCausalLM.from_pretrained(gpt)(ids, labels=ids).loss.item()
    test_set = cut_sequences(Subwords(str(gpt)).pack([text])[0], 32)
    scores = evaluate(CausalLM(str(gpt), None, 32).eval(), test_set)
    assert scores["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)


def test_users_text_cannot_spell_a_special_token(gpt):
    assert len(Subwords(str(gpt)).context("<|end|>")) > 2


def test_with_lora_only_the_adapters_travel_and_are_noised_and_stored(settings, gpt):
    run = fedpriv.simulate(**settings, lora_rank=2)
    stored = load_file(run.out / "model.safetensors")
    assert all("lora_" in name for name in stored)
    assert run.summary["parameters"] == sum(t.numel() for t in stored.values()) == 512
    original = load_file(gpt / "model.safetensors")["transformer.wte.weight"]
    assert torch.equal(run.model.network.get_input_embeddings().weight, original)
    assert run.metrics["perplexity"] < 0.8 * run.summary["initial_metrics"]["perplexity"]
    assert fedpriv.simulate(out=run.out, resume=True).summary == run.summary


def test_a_whole_model_is_fine_tuned_and_predicts(settings, cli):
    run = fedpriv.simulate(**settings | {"rounds": 50, "noise_multiplier": 0})
    assert run.summary["parameters"] == run.model.network.num_parameters()
    assert json.loads(cli("predict", run.out, "thank", "--json")[1])["suggestions"][0] == "you"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state_size": 8}, "belongs to the LSTM"),
        ({"unroll": 64}, "at most 32"),
        ({"model": None, "lora_rank": 2}, "lora_rank"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused(settings, change, message):
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.simulate(**settings | change)


def test_pickled_weights_are_never_loaded(settings, gpt, tmp_path):
    for path in gpt.glob("*.json"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    torch.save(load_file(gpt / "model.safetensors"), tmp_path / "pytorch_model.bin")
    with pytest.raises(fedpriv.InputError, match="safetensors"):
        fedpriv.simulate(**settings | {"model": tmp_path})
