"""Models that transformers itself wrote, opened here, and runs that start from given weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import llm
from llm.cli import plan
from llm.data.batches import Loader
from llm.data.mixture import Mixture
from llm.engine import build_engine
from llm.errors import UserError
from llm.interop.stored import open_model
from llm.model.decoder import Decoder
from llm.prep.bpe import sample, train_bpe
from llm.prep.encode import find_tokenizer
from llm.prep.shard import write_shards
from llm.prep.sources import Corpus
from llm.train.init_from import load_run
from llm.train.loop import train
from llm.train.preflight import preflight
from tests.support import (
    CPU,
    VOCAB,
    checksums,
    curve,
    events,
    metrics,
    on_ranks,
    parallel,
    random_batch,
    resolved,
    whole,
    write_jsonl,
)
from tests.test_guard import POISONS, sabotage

IDS = torch.from_numpy(random_batch(2, 50).tokens_BT)
SCALING = {"factor": 4.0, "low_freq_factor": 0.5, "high_freq_factor": 3.0, "original_max_position_embeddings": 32}
LLAMA = {"vocab_size": VOCAB, "hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 6}
LLAMA |= {"intermediate_size": 40, "initializer_range": 0.15}
LLAMA4 = LLAMA | {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size_mlp": 56, "num_local_experts": 4}
EVERYTHING = {"rope_parameters": SCALING | {"rope_type": "llama3", "rope_theta": 900.0}, "rms_norm_eps": 1e-3}
EVERYTHING |= {"head_dim": 12, "num_key_value_heads": 2, "tie_word_embeddings": True}
LAYERS = {"interleave_moe_layer_step": 2, "num_experts_per_tok": 2, "no_rope_layer_interval": 3, "floor_scale": 5}
LAYERS |= {"attention_chunk_size": 8, "attn_scale": 0.3}


def their_model(folder, tokenizer, model_type, fields, **saving):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **json.loads(json.dumps(fields))))
    for name, param in model.named_parameters():
        torch.nn.init.normal_(param, *((1, 0.3) if "norm" in name else (0, 0.15)))
    model.save_pretrained(folder, **saving)
    tokenizer.save(folder)
    return model.eval()


def weights(name):
    stored = open_model(name)
    with torch.device("meta"):
        model = Decoder(stored.config)
    return model, {name: stored.read(name, torch.empty(param.shape)) for name, param in model.named_parameters()}


def logits(name, ids=IDS):
    model, tensors = weights(name)
    model.load_state_dict(tensors, assign=True)
    return model.logits(ids)


def edit_config(folder, changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def llama4(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama4")
    return folder, their_model(folder, tokenizer, "llama4_text", LLAMA4 | LAYERS)


@pytest.fixture
def copy(llama4, tmp_path):
    return Path(shutil.copytree(llama4[0], tmp_path / "source"))


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("llama", LLAMA),
        ("llama", LLAMA | EVERYTHING),
        ("llama4_text", LLAMA4),
        ("llama4_text", LLAMA4 | EVERYTHING | LAYERS),
        ("llama4_text", LLAMA4 | LAYERS | {"attn_temperature_tuning": False, "use_qk_norm": False, "moe_layers": []}),
        ("llama4_text", LLAMA4 | LAYERS | {"layer_types": ["full_attention"] * 4, "no_rope_layers": [1, 0, 1, 0]}),
    ],
)
def test_logits_are_those_of_transformers(tokenizer, tmp_path, model_type, fields):
    theirs = their_model(tmp_path, tokenizer, model_type, fields, max_shard_size="100KB")
    assert_close(logits(tmp_path), theirs(IDS).logits, rtol=0, atol=1e-4)
    (tmp_path / "config.json").write_text(json.dumps(fields | {"model_type": model_type}))  # the rest by default
    assert_close(logits(tmp_path), theirs(IDS).logits, rtol=0, atol=1e-4)
    assert open_model(tmp_path).context_length == theirs.config.max_position_embeddings


def test_a_released_llama_4_in_its_older_spelling(llama4, tokenizer, tmp_path):
    from transformers import Llama4Config, Llama4ForConditionalGeneration

    vision = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 24)
    text = LLAMA4 | LAYERS | {"rope_theta": 900.0, "rope_scaling": SCALING | {"rope_type": "llama3"}}
    config = Llama4Config(text_config=json.loads(json.dumps(text)), vision_config=vision | {"image_size": 56})
    theirs = Llama4ForConditionalGeneration(config).eval()
    theirs.language_model.load_state_dict(llama4[1].state_dict())
    theirs.bfloat16().save_pretrained(tmp_path)
    theirs = Llama4ForConditionalGeneration.from_pretrained(tmp_path, dtype=torch.float32)
    edit_config(tmp_path, {"text_config": text | {"no_rope_layers": [], "attn_temperature_tuning": 4}})
    assert_close(logits(tmp_path), theirs(IDS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}, "Qwen2ForCausalLM"),
        ({"model_type": "llama", "architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_act": "gelu"}, "hidden_act is gelu"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type is linear"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type is yarn"),
        ({"moe_layers": [1, 2]}, "moe_layers"),
        ({"no_rope_layers": [1, 0, 0, 1]}, "no_rope_layers"),
        ({"layer_types": ["chunked_attention"] * 4}, "layer_types"),
        ({"hidden_size": "wide"}, "hidden_size is wide"),
        ({"moe_layers": 3}, "malformed"),
        ({"max_position_embeddings": 0}, "max_position_embeddings is 0"),
        ({"head_dim": 8}, "q_proj.weight has the shape"),
        ({"moe_layers": []}, "lacks model.layers.1.feed_forward.gate_proj"),
        ({"tie_word_embeddings": True}, "lm_head.weight differ"),
    ],
)
def test_another_model_is_refused_by_name(copy, changes, message):
    edit_config(copy, changes)
    with pytest.raises(UserError, match=message):
        weights(copy)


def test_unusable_files_are_named(copy):
    (copy / "generation_config.json").write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(UserError, match="has eos_token_id"):
        llm.load(copy)
    file = copy / "model.safetensors"
    save_file({name: tensor.to(torch.int8) for name, tensor in load_file(file).items()}, file)
    with pytest.raises(UserError, match="is quantized"):
        weights(copy)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"model\.safetensors cannot be read"):
        weights(copy)
    file.rename(copy / "pytorch_model.bin")
    with pytest.raises(UserError, match="Pickled"):
        weights(copy)


def loaded_on_ranks(world, folder, layouts):
    stored, results = open_model(folder), []
    for layout in layouts:
        config = resolved(parallel(layout) | {"model": stored.config.to_dict(), "data.seq_len": 32}, world.size)
        results.append(whole(build_engine(config, world, stored).weights.pieces(), world))
    return results


def test_every_layout_loads_its_own_pieces(llama4):
    layouts = ["", "tensor=2", "expert=2", "pipeline=2", "engine=zero3"]
    for tensors in on_ranks(2, loaded_on_ranks, llama4[0], layouts)[0]:
        assert_close(tensors, weights(llama4[0])[1], rtol=0, atol=0)


@pytest.fixture
def continued(shards, tmp_path):
    """Builds a config from a file that does not state the model."""
    text = "data: {seq_len: 37}\ntrain: {steps: 6, batch_size: 6, precision: fp32}\neval: {tokens: 500}\n"
    (tmp_path / "a.yaml").write_text(text + "log: {sample_tokens: 0}")
    common = [f"out={tmp_path / 'run'}", f"data.path={shards.folder}"]
    return lambda source, *more: load_run(str(tmp_path / "a.yaml"), [*common, f"init_from={source}", *more])


def first_loss(theirs, run):
    config = open_model(run).checkpoint.config
    [batch] = Loader(config, Mixture(config.data), 0, 1).train_step(1)
    scores = theirs(torch.from_numpy(batch.tokens_BT).long()).logits
    return torch.nn.functional.cross_entropy(scores.double().mT, torch.from_numpy(batch.targets_BT).long()).item()


def test_a_run_starts_at_the_models_loss_and_resumes_without_it(llama4, copy, continued, tmp_path):
    train(continued(copy, f"out={tmp_path / 'straight'}"), CPU)
    train(continued(copy, "train.stop_at_step=3"), CPU)
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(first_loss(llama4[1], tmp_path / "run"), rel=1e-5)
    shutil.rmtree(copy)
    with pytest.raises(UserError, match="cannot change init_from"):
        train(continued(llama4[0]), CPU)
    train(continued(copy), CPU)
    assert curve(tmp_path / "run") == curve(tmp_path / "straight")
    assert checksums(tmp_path / "run") == checksums(tmp_path / "straight")


def test_the_automatic_rates_move_no_weight_far(llama4, continued, tmp_path):
    train(continued(llama4[0]), CPU)
    before, after = weights(llama4[0])[1], weights(tmp_path / "run")[1]
    assert all(0 < (after[name] - old).norm() < 0.03 * old.norm() for name, old in before.items())


@pytest.mark.parametrize("source_is_gone", [False, True])
def test_a_rollback_to_the_start(run, continued, tmp_path, monkeypatch, source_is_gone):
    source = {"out": str(tmp_path / "source"), "model.num_layers": 2, "train.steps": 2, "log.sample_tokens": 0}
    train(run(source), CPU)
    start, settings = weights(tmp_path / "source")[1], (tmp_path / "source", "train.steps=10", "optim.lr=0")
    sabotage(monkeypatch, [1], *POISONS["nan"][:2])
    train(continued(*settings, "train.stop_at_step=1"), CPU)
    train(run(source | {"train.steps": 4}), CPU)  # which must not change where the other began
    if source_is_gone:
        shutil.rmtree(tmp_path / "source")
        with pytest.raises(UserError, match="step 1 is intact"):
            train(continued(*settings, "train.steps=40"), CPU)
        return
    train(continued(*settings), CPU)
    assert len(events(tmp_path / "run", "rollback")) == 1
    assert_close(weights(tmp_path / "run")[1], start, rtol=0, atol=0)


def test_init_from_supplies_the_model(llama4, continued):
    model = open_model(llama4[0]).config
    assert continued(llama4[0], "model.dim=48", "model.vocab_size=auto", "model.rope_scaling=null").model == model
    assert load_run("tiny", ["out=a", "data.path=b", f"init_from={llama4[0]}"]).model == model
    for conflict in ("model.dim=64", "model.num_experts=0", "model.attention_chunk=null", "model.norm_eps=1e-3"):
        with pytest.raises(UserError, match=f"has {conflict.partition('=')[0]}="):
            continued(llama4[0], conflict)


def test_shards_of_another_tokenizer_are_refused(llama4, continued, tmp_path):
    corpus = Corpus.find([write_jsonl(tmp_path / "b.jsonl", [f"quux {n * 7919} vexing zephyr" for n in range(300)])])
    other = write_shards(corpus, train_bpe(sample(corpus, 10**6), VOCAB), tmp_path / "other", val=0.1)
    with pytest.raises(UserError, match=f"{other.tokenizer.fingerprint}.* --tokenizer {llama4[0]}"):
        train(continued(llama4[0], f"data.path={other.folder}"), CPU)
    assert not (tmp_path / "run").exists()


def test_plan_counts_the_given_model(llama4, capsys):
    plan.command("tiny", [f"init_from={llama4[0]}"], as_json=True)
    assert json.loads(capsys.readouterr().out)["total_params"] == llama4[1].num_parameters()


@pytest.mark.parametrize(("lr", "passes"), [("auto", True), ("0.3", False)])
def test_check_judges_a_trained_models_rate(trained, continued, tmp_path, monkeypatch, lr, passes):
    monkeypatch.setattr("llm.train.preflight.RANGE_STEPS", 12)
    monkeypatch.setattr("llm.train.preflight._plot", lambda *args: None)
    config = continued(trained, f"optim.lr={lr}", "train.batch_size=2")
    findings = {finding.name: finding.passed for finding in preflight(config, CPU, tmp_path / "a.png")}
    assert findings["initial_loss"] and findings["lr_range"] == passes and (findings["overfit"] or not passes)


@pytest.mark.peer
def test_smollm2(corpus, continued, tmp_path):
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M"
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    shards = write_shards(corpus, find_tokenizer(name), tmp_path / "shards", val=0.1)
    ids = torch.from_numpy(shards.train.tokens(0, 200).astype("int64"))[None]
    assert_close(logits(name, ids), theirs(ids).logits, rtol=0, atol=1e-3)
    train(continued(name, f"data.path={shards.folder}", "train.steps=1", "optim.name=adamw"), CPU)
    assert metrics(tmp_path / "run")[0]["loss"] == pytest.approx(first_loss(theirs, tmp_path / "run"), rel=1e-5)
