"""An export is held to transformers itself, never to a round trip."""

import json
import re
import shutil
import sys
from copy import deepcopy
from pathlib import Path

import gguf
import pytest
import torch
from tokenizers.processors import TemplateProcessing
from torch.testing import assert_close

import llm
from llm.checkpoint.manifest import Checkpoint
from llm.cli import export
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.files import write_json
from llm.infer.harness import Backend
from llm.interop.hf import export_hf
from llm.interop.stored import open_model
from llm.prep.bpe import EOS
from llm.train.loop import train
from tests.support import CPU, ROOT, VOCAB, prose, random_batch, write_jsonl
from tests.test_import import LLAMA as THEIR_LLAMA
from tests.test_import import their_model

QUICK = {"train.steps": 4, "optim.lr": 0.05, "log.sample_tokens": 0}
LLAMA = {"model.num_experts": 0, "model.nope_every": 0, "model.attention_chunk": None, "model.qk_norm": False}
IDS = torch.from_numpy(random_batch(2, 50).tokens_BT)


def exported(run, out, dtype=torch.float32, **options):
    from transformers import AutoModelForCausalLM

    export_hf(open_model(run), out, dtype, **options)
    model, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert model.dtype == dtype and not any(report.values())
    return model


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({}, "Llama4"),
        ({"model.top_k": 1, "model.moe_every": 1, "model.rope_scaling.high_freq_factor": 1.0}, "Llama4"),
        ({"model.num_experts": 0, "model.tie_embeddings": True, "model.nope_every": 2}, "Llama4"),
        ({"model.qk_norm": False, "model.rope_scaling": None, "model.temperature_scale": 0}, "Llama4"),
        ({"model.attention_chunk": None, "model.nope_every": 0}, "Llama4"),
        (LLAMA, "Llama"),
        (LLAMA | {"model.tie_embeddings": True, "model.nope_every": 5, "model.rope_scaling": None}, "Llama"),
        (LLAMA | {"model.num_heads": 10}, "Llama4"),  # Llama's heads must divide the width
    ],
)
def test_transformers_computes_the_same_logits(run, tmp_path, changes, kind):
    train(run(changes | QUICK), CPU)
    theirs = exported(tmp_path / "run", tmp_path / "hf", file_bytes=50_000)
    assert type(theirs).__name__ == f"{kind}ForCausalLM"
    assert_close(llm.load(tmp_path / "run", "fp32", "cpu").logits(IDS), theirs(IDS).logits, rtol=0, atol=1e-4)
    sizes = [path.stat().st_size for path in (tmp_path / "hf").glob("*.safetensors")]
    assert len(sizes) > 3 and max(sizes) < 80_000  # the largest tensor's


def test_the_older_rope_fields_alone_give_the_same_model(trained, tmp_path):
    """They are all that transformers 4 reads."""
    theirs = exported(trained, tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    assert fields.pop("rope_parameters")["rope_theta"] == fields["rope_theta"] == 1000
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert_close(type(theirs).from_pretrained(tmp_path)(IDS).logits, theirs(IDS).logits, rtol=0, atol=0)


def test_transformers_generates_the_same_tokens(trained, tmp_path):
    from transformers import AutoTokenizer

    theirs, tokenizer = exported(trained, tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    inputs = tokenizer("Document é世", return_tensors="pt")
    ids = theirs.generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs.input_ids.shape[1] :].tolist()
    ours = list(llm.load(trained, "fp32", "cpu").stream_ids("Document é世", max_tokens=30, temperature=0))
    assert len(ours) > 8 and ours == [index for index in ids if index != tokenizer.eos_token_id]

    def only_eos(ids, scores):
        return scores.index_fill(1, torch.tensor(open_model(trained).tokenizer.eos_id), 1e4)

    stopped = theirs.generate(**inputs, max_new_tokens=30, do_sample=False, logits_processor=[only_eos])
    assert stopped.shape[1] == inputs.input_ids.shape[1] + 1


@pytest.mark.parametrize("template", [None, "$A", "$A eos"])
def test_the_tokenizer_encodes_as_in_the_shards(trained, tmp_path, template, monkeypatch):
    from transformers import AutoTokenizer

    ours = open_model(trained).tokenizer
    if template:
        ours.backend.post_processor = TemplateProcessing(template, special_tokens=[("eos", ours.eos_id)])
    monkeypatch.setattr(Checkpoint, "tokenizer", lambda _: ours)
    export_hf(stored := open_model(trained), tmp_path, torch.float32)
    assert Backend(stored.tokenizer, 37, 100, None).tok_encode("a") == ours.encode_prompt("a")
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    for text in ("hello é世 😀", "a\0b\r\n", "  runs   of spaces  ", " ,. 12345", ""):
        assert theirs(text).input_ids == [ours.bos_id, *ours.encode(text)]
        assert theirs.decode(ours.encode(text)) == text
    assert (theirs.bos_token_id, theirs.eos_token_id) == (ours.bos_id, ours.eos_id)
    assert open_model(tmp_path).tokenizer.fingerprint == ours.fingerprint


def test_without_a_bos_a_run_and_its_export_open_a_prompt_alike(trained, tokenizer, tmp_path, monkeypatch):
    bare = Tokenizer(deepcopy(tokenizer.backend), eos=EOS, bos=EOS)
    monkeypatch.setattr(Checkpoint, "tokenizer", lambda _: bare)
    export.command(str(trained), tmp_path)
    for lm in map(llm.load, (trained, tmp_path)):
        assert (lm.encode("the river"), lm.encode("")) == (bare.encode("the river"), [bare.eos_id])


@pytest.mark.parametrize("place", ["files", "config", "list"])
def test_an_imports_chat_templates_and_prompts_are_handed_on(tokenizer, tmp_path, place):
    from transformers import AutoTokenizer, GenerationConfig

    source, templates = tmp_path / "source", {"default": "{{ bos_token }}é{{ messages[0].content }}", "tools": "b"}
    (bare := deepcopy(tokenizer)).backend.post_processor = TemplateProcessing("$A")
    their_model(source, bare, "llama", THEIR_LLAMA)
    GenerationConfig(do_sample=True, temperature=0.6).save_pretrained(source)
    theirs = AutoTokenizer.from_pretrained(source)
    theirs.chat_template = templates["default"] if place == "config" else templates
    theirs.save_pretrained(source)
    if place != "files":
        shutil.rmtree(source / "additional_chat_templates", ignore_errors=True)
        (source / "chat_template.jinja").unlink()
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        fields = json.loads((path := source / "tokenizer_config.json").read_text())
        write_json(path, fields | {"chat_template": listed if place == "list" else templates["default"]})
    export.command(str(source), tmp_path / "hf")
    export.command(str(source), tmp_path / "a.gguf", "gguf")
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").chat_template == theirs.chat_template
    assert GenerationConfig.from_pretrained(tmp_path / "hf").temperature == 0.6
    written = gguf.GGUFReader(tmp_path / "a.gguf").fields
    assert written["tokenizer.chat_template"].contents() == templates["default"]
    assert not written["tokenizer.ggml.add_bos_token"].contents()
    assert llm.load(source).encode("a") == theirs("a").input_ids == tokenizer.encode("a")


def test_an_export_never_generates_a_spare_id(run, tmp_path):
    train(run(QUICK | {"model.vocab_size": 384}), CPU)
    theirs = exported(tmp_path / "run", tmp_path / "hf")
    theirs.lm_head.register_forward_hook(lambda _, inputs, logits: logits + 100 * (torch.arange(384) >= VOCAB))
    assert theirs(IDS).logits.argmax(-1).min() >= VOCAB
    for sampling in ({"do_sample": False}, {"do_sample": True, "top_k": 5}, {"do_sample": True, "top_p": 0.9}):
        assert theirs.generate(IDS[:, :4], max_new_tokens=5, **sampling).max() < VOCAB


def test_a_bf16_export_is_the_rounded_model(trained, tmp_path):
    exact, rounded = exported(trained, tmp_path / "a"), exported(trained, tmp_path / "b", torch.bfloat16)
    assert_close(rounded.state_dict(), exact.bfloat16().state_dict(), rtol=0, atol=0)


def run_python_of(page: Path):
    names = {}
    exec(re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1], names)
    return names


def test_the_model_card_is_true_and_its_code_runs(trained, tmp_path, monkeypatch, capsys):
    from huggingface_hub import ModelCard

    theirs, card = exported(trained, tmp_path), ModelCard.load(tmp_path / "README.md")
    assert card.data.library_name == "transformers" and str(trained.parent) not in card.text
    assert f"| Parameters | {theirs.num_parameters():,} |" in card.text and f"{60 * 6 * 37:,} tokens" in card.text
    monkeypatch.chdir(tmp_path)
    run_python_of(tmp_path / "README.md")
    assert capsys.readouterr().out.startswith("Once upon a time")


@pytest.mark.parametrize(("format", "module"), [("gguf", "gguf"), ("onnx", "onnx"), ("onnx", "onnxscript")])
def test_a_missing_extra_is_named(trained, tmp_path, monkeypatch, format, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"pip install '\.\[{format}\]'"):
        export.command(str(trained), tmp_path / "out", format)


def test_the_manuals_lora_recipe(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export.command(str(trained), Path("demo-hf"))
    texts = [prose(serial, 10).replace("Document", "Letter") for serial in range(24)]
    write_jsonl(Path("tune.jsonl"), texts)
    tuned = run_python_of(ROOT / "docs/export.md")["merged"].eval()
    before, after = (llm.load(name, "fp32", "cpu") for name in ("demo-hf", "demo-tuned"))
    ids = torch.tensor([before.tokenizer.encode_prompt(texts[0])])
    losses = [torch.nn.functional.cross_entropy(lm.logits(ids)[0, :-1], ids[0, 1:]) for lm in (before, after)]
    assert losses[1] < losses[0] - 0.01
    assert_close(after.logits(ids), tuned.cpu()(ids).logits, rtol=0, atol=1e-4)
