"""An export is held to transformers itself, never to a round trip."""

import pytest
import torch
from torch.testing import assert_close

import llm
from llm.checkpoint.manifest import Checkpoint
from llm.interop.hf import export_hf
from llm.train.loop import train
from tests.support import CPU, VOCAB, random_batch


def exported(run, out, dtype=torch.float32, **options):
    from transformers import AutoModelForCausalLM

    export_hf(Checkpoint.find(run), out, dtype, **options)
    model, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert type(model).__name__ == "Llama4ForCausalLM" and model.dtype == dtype
    assert not any(report.values())
    return model


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"model.top_k": 1, "model.moe_every": 1, "model.rope_scaling.high_freq_factor": 1.0},
        {"model.num_experts": 0, "model.tie_embeddings": True, "model.nope_every": 2},
        {"model.qk_norm": False, "model.rope_scaling": None, "model.temperature_scale": 0, "model.vocab_size": 320},
        {"model.attention_chunk": None, "model.nope_every": 0},
    ],
)
def test_transformers_computes_the_same_logits(run, tmp_path, changes):
    train(run(changes | {"optim.lr": 0.03}), CPU)
    theirs = exported(tmp_path / "run", tmp_path / "hf", file_bytes=200_000)
    ids = torch.from_numpy(random_batch(2, 50).tokens_BT)
    assert_close(llm.load(tmp_path / "run", "fp32", "cpu").logits(ids), theirs(ids).logits, rtol=0, atol=1e-4)
    assert (theirs.generation_config.suppress_tokens or []) == list(range(VOCAB, theirs.config.vocab_size))


def test_transformers_generates_the_same_text(trained, tmp_path):
    from transformers import AutoTokenizer

    theirs, tokenizer = exported(trained, tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    inputs = tokenizer("Document é世", return_tensors="pt")
    ids = theirs.generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs.input_ids.shape[1] :]
    ours = llm.load(trained, "fp32", "cpu").generate("Document é世", max_tokens=30, temperature=0)
    assert ours and ours == tokenizer.decode(ids, skip_special_tokens=True)
    assert theirs.generation_config.eos_token_id == tokenizer.eos_token_id


def test_a_bf16_export_is_the_rounded_model(trained, tmp_path):
    exact, rounded = exported(trained, tmp_path / "a"), exported(trained, tmp_path / "b", torch.bfloat16)
    assert_close(rounded.state_dict(), exact.bfloat16().state_dict(), rtol=0, atol=0)
