"""Hugging Face models, on a tiny GPT-2 with random weights that the tests make."""

import json
import math

import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import fedpriv
from fedpriv.data.vocabulary import FIRST_WORD
from fedpriv.federation.workers.shipping import pack
from fedpriv.nextword.metrics import evaluate
from fedpriv.nextword.model import next_word_loss
from fedpriv.nextword.pretrained import CausalLM, Subwords
from fedpriv.nextword.sequences import cut_sequences
from fedpriv.privacy.clipping import Clipping
from fedpriv.training.parameters import check_model
from fedpriv.training.recipe import Recipe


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


def test_a_lora_worker_holds_one_copy_of_the_frozen_weights_for_all_its_users(gpt):
    def addresses(net):
        frozen = (weight for weight in net.parameters() if not weight.requires_grad)
        return [torch._C._data_address(weight) for weight in frozen]  # data_ptr() would copy

    def loss(net, batch):
        used.append(net)
        return next_word_loss(net, batch)

    model, ids, used = CausalLM(str(gpt), 2, 8), torch.randint(FIRST_WORD, 99, (4, 8)), []
    model = check_model(model)
    trainer = fedpriv.Task(lambda: model, [(ids, ids)] * 2, loss).trainer(model)
    recipe = Recipe(
        client_lr=0.1,
        batch_size=2,
        local_epochs=1,
        single_step=False,
        clipping=Clipping(1.0),
        clip_every_batch=True,
    )
    for user in range(2):
        assert trainer.update(np.ones(512, np.float32), user, recipe, np.random.default_rng()).any()
    assert used[0] is not used[-1]
    assert addresses(used[0]) == addresses(used[-1]) == addresses(model) != []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_frozen_weights_reach_a_worker_outside_the_pickle_that_it_keeps(dtype):
    def model():
        return torch.nn.Sequential(base, torch.nn.Linear(500, 1, dtype=dtype))

    base = torch.nn.Linear(500, 500, dtype=dtype).requires_grad_(False)
    task = fedpriv.Task(torch.nn.Identity, [None], next_word_loss)
    packed = pack(task.trainer(model()), None, portable=False)
    assert len(packed.pickled) < base.weight.nbytes / 10
    arrived, _ = packed.open()._clone()
    assert torch.equal(arrived[0].weight, base.weight)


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


SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "vocab_size": 320}


def saved(network, gpt, folder):
    network.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(gpt).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("BertForMaskedLM", "looks at later tokens"),
        ("RobertaForMaskedLM", "looks at later tokens"),
        ("LlamaModel", "lacks 1 .* lm_head.weight"),
        ("LlamaForSequenceClassification", "lacks 1 .* lm_head.weight"),
    ],
)
def test_encoders_and_checkpoints_without_a_head_are_refused(
    settings, gpt, tmp_path, kind, message, lora_rank
):
    kind = getattr(transformers, kind)
    folder = saved(kind(kind.config_class(**SIZES)), gpt, tmp_path / "model")
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.simulate(**settings | {"model": folder}, lora_rank=lora_rank)
    assert not settings["out"].exists()


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("BertLMHeadModel", {"is_decoder": True}),
        ("LlamaModel", {"tie_word_embeddings": True}),
        ("MixtralForCausalLM", {"num_key_value_heads": 2}),
    ],
)
def test_other_causal_models_and_tied_heads_are_accepted(gpt, tmp_path, kind, changes):
    kind = getattr(transformers, kind)
    folder = saved(kind(kind.config_class(**SIZES, **changes)), gpt, tmp_path)
    assert CausalLM(str(folder), None, 8)(torch.tensor([[5, 6]])).shape == (1, 2, FIRST_WORD + 320)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_an_export_loads_in_peft_and_transformers(settings, gpt, cli, tmp_path, lora_rank):
    run = fedpriv.simulate(**settings | {"rounds": 3}, lora_rank=lora_rank)
    out = tmp_path / "export"
    assert cli("export", run.out, "--out", out)[0] == 0
    ids = transformers.AutoTokenizer.from_pretrained(out)(
        "thank you", return_tensors="pt"
    ).input_ids
    trained = run.model.network(ids).logits
    base = transformers.AutoModelForCausalLM.from_pretrained(gpt)
    assert not torch.allclose(base(ids).logits, trained, atol=0.01)
    loaded = [transformers.AutoModelForCausalLM.from_pretrained(out)]
    if lora_rank:
        loaded.append(peft.PeftModel.from_pretrained(base, out))
        loaded.append(peft.AutoPeftModelForCausalLM.from_pretrained(out))
    for network in loaded:
        torch.testing.assert_close(network(ids).logits, trained)
    assert json.loads((out / "model.json").read_text())["privacy"]["epsilon"] == run.epsilon
