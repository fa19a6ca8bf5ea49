"""GGUF and ONNX exports, run in the real llama.cpp and onnxruntime."""

import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import gguf
import httpx
import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers
import torch
from tokenizers import normalizers, pre_tokenizers
from torch.testing import assert_close

from llm.config.load import load_config, preset_names
from llm.config.schema import VisionConfig
from llm.data.tokenizer import Tokenizer
from llm.errors import Damaged, UserError
from llm.interop import gguf_vocab
from llm.interop.gguf import architecture, export_gguf
from llm.interop.gguf_vocab import _LLAMA3_PATTERN
from llm.interop.onnx import export_onnx
from llm.interop.prompts import prompt_ids
from llm.interop.stored import open_model
from llm.model.decoder import Decoder
from llm.plan.recipe import Setting, resolve
from llm.prep.bpe import MIN_VOCAB, train_bpe
from llm.train.loop import train
from tests.support import CPU, DEVICE, ROOT, VOCAB, given, random_model, resolved, wait_for

# The test model with the settings that llama.cpp fixes, and with padded rows.
MOE = {"model.attention_chunk": 8192, "model.temperature_floor": 8192, "model.temperature_scale": 0.1}
MOE |= {"model.vocab_size": 384}
DENSE = MOE | {"model.num_experts": 0, "model.top_k": 1}
LLAMA = DENSE | {"model.nope_every": 0, "model.qk_norm": False, "model.attention_chunk": None}
PROMPTS = ["Document 7.\nThe river", "Small boats", "It's 12345 stones,  they'RE\tsure!\n\n", "Žluťoučký 河 🙂"]


def held(model, tokenizer, context_length=64):
    """What an export asks of a stored model, for one in memory."""
    weights = model.state_dict()
    return SimpleNamespace(
        config=model.config,
        tokenizer=tokenizer,
        stop_ids=[tokenizer.eos_id],
        chat_templates={},
        context_length=context_length,
        read=lambda name, like: like.copy_(weights[name]),
    )


def loaded(stored):
    model = Decoder(stored.config)
    for name, tensor in model.state_dict().items():
        stored.read(name, tensor)
    return model.requires_grad_(False)


def greedy(logits, stored, prompt, count):
    ids = prompt_ids(stored.tokenizer, prompt)
    for _ in range(count):
        ids.append(int(logits(torch.tensor([ids]))[0, -1, : stored.tokenizer.vocab_size].argmax()))
        if ids[-1] in stored.stop_ids:
            break
    return ids[len(prompt_ids(stored.tokenizer, prompt)) :]


def onnx_logits(folder):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return lambda ids: torch.from_numpy(session.run(["logits"], {"input_ids": ids.numpy()})[0])


def llama_cpp(program, file):
    """Its command line. The default cache would round keys and values to FP16."""
    if not (path := shutil.which(program)):
        pytest.skip("needs llama.cpp on the PATH")
    return [path, "-m", file, "--threads", "1", "--flash-attn", "off", "-ctk", "f32", "-ctv", "f32"]


def llama_cpp_logits(file, prompt):
    """The prompt's ids, and the logits after the last one."""
    (text := file.with_suffix(".txt")).write_text(prompt, "utf-8")
    options = ["-f", text, "-c", "8448", "-b", "8448", "--save-logits", "--logits-output-dir", file.parent]
    subprocess.run(llama_cpp("llama-debug", file) + options, check=True, capture_output=True)
    ids = np.fromfile(file.parent / f"llamacpp-{file.stem}-tokens.bin", np.int32)
    return ids.tolist(), torch.from_numpy(np.fromfile(file.parent / f"llamacpp-{file.stem}.bin", np.float32))


@contextmanager
def llama_server(file):
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/llama.sock"
        server = subprocess.Popen([*llama_cpp("llama-server", file), "-c", "256", "--host", socket])
        client = httpx.Client(transport=httpx.HTTPTransport(uds=socket), base_url="http://localhost", timeout=120)

        def ready():
            assert server.poll() is None
            with suppress(httpx.TransportError):
                return client.get("/health").is_success

        try:
            wait_for(ready)
            yield lambda path, **body: client.post(path, json=body).raise_for_status().json()["tokens"]
        finally:
            client.close()
            server.kill()
            server.wait()


@pytest.mark.parametrize("preset", preset_names())
def test_every_presets_decoder_suits_llama_cpp(preset):
    config = resolve(load_config(preset, ["out=unused", "data.path=unused"]), Setting(DEVICE, 1, VOCAB))
    assert architecture(config.model.model_copy(update={"vision": None}), 10**6) == "llama4"


@pytest.mark.parametrize(
    ("changes", "harmless_up_to"),
    [
        ({"attention_chunk": 100}, 100),
        ({"attention_chunk": None}, 8192),
        ({"temperature_floor": 100}, 99),
        ({"temperature_scale": 0}, 8191),
        ({"nope_every": 2}, 0),
        ({"nope_every": 0}, 0),
        ({"qk_norm": False}, 0),
        ({"qk_norm": True, "num_experts": 128}, 0),
    ],
)
def test_gguf_refuses_a_setting_from_the_length_at_which_llama_cpp_departs(changes, harmless_up_to):
    config = resolved(MOE | {f"model.{key}": value for key, value in changes.items()}).model
    if harmless_up_to:
        assert architecture(config, harmless_up_to) == "llama4"
    with pytest.raises(UserError, match=rf"assumes model\.{next(iter(changes))}=[^,]*\. Export"):
        architecture(config, harmless_up_to + 1)


@pytest.mark.parametrize("export", [export_gguf, export_onnx])
def test_an_image_encoder_is_refused(export, tokenizer, tmp_path):
    stored = held(random_model(MOE), tokenizer)
    stored.config = stored.config.model_copy(update={"vision": VisionConfig(dim=16, num_layers=1)})
    with pytest.raises(UserError, match=r"model\.vision"):
        export(stored, tmp_path / "out", torch.float32)


def test_gguf_refuses_a_tokenizer_that_llama_cpp_would_change(tokenizer, tmp_path):
    changes = {"normalizer": normalizers.NFKC(), "pre_tokenizer": pre_tokenizers.Whitespace()}
    for part, value in changes.items():
        setattr((changed := deepcopy(tokenizer)).backend, part, value)
        with pytest.raises(UserError, match=part.replace("_", "-")):
            export_gguf(held(random_model(MOE), changed), tmp_path / "model.gguf", torch.float32)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("text", "warnings"), [("\u0915\u093f", 1), ("Žluťoučký 河", 0)])
def test_gguf_warns_of_tokens_that_llama_cpp_would_divide(text, warnings, tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(gguf_vocab.log, "warning", lambda *message: said.append(message))
    export_gguf(held(random_model(LLAMA), train_bpe([text], VOCAB)), tmp_path / "model.gguf", torch.float32)
    assert len(said) == warnings


@pytest.mark.parametrize(("changes", "name"), [(LLAMA, "llama"), (DENSE, "llama4"), (MOE, "llama4")])
def test_gguf_holds_the_tokenizer_and_no_padded_row(changes, name, tokenizer, tmp_path):
    model = random_model(changes)
    export_gguf(held(model, tokenizer), tmp_path / "model.gguf", torch.bfloat16)
    file = gguf.GGUFReader(tmp_path / "model.gguf")
    assert file.fields["general.architecture"].contents() == name
    assert file.fields["tokenizer.ggml.tokens"].contents() == list(map(tokenizer.backend.id_to_token, range(VOCAB)))
    head = next(tensor for tensor in file.tensors if tensor.name == "output.weight")
    assert torch.equal(torch.tensor(head.data).view(torch.bfloat16), model.head_weight[:VOCAB].bfloat16())
    assert [path.name for path in tmp_path.iterdir()] == ["model.gguf"]


def test_exports_overwrite_nothing_and_leave_nothing_on_failure(tokenizer, tmp_path):
    stored, out = held(random_model(LLAMA | {"model.num_layers": 1}), tokenizer), tmp_path / "out"
    read = stored.read

    def damaged(name, like):
        raise Damaged(name)

    def overtaken(name, like):
        out.write_text("mine")
        return read(name, like)

    stored.read = damaged
    for export in (export_gguf, export_onnx):
        with pytest.raises(Damaged):
            export(stored, out, torch.float32)
        assert not any(tmp_path.iterdir())
    for stored.read, export in ((overtaken, export_gguf), (damaged, export_gguf), (damaged, export_onnx)):
        with pytest.raises(UserError, match="already exists"):
            export(stored, out, torch.float32)
        assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("changes", "dtype"),
    [
        ({"model.num_layers": 2, "model.nope_every": 2}, torch.float32),
        pytest.param({"model.tie_embeddings": True, "model.top_k": 1}, torch.bfloat16, marks=pytest.mark.peer),
    ],
)
def test_onnx_gives_our_logits_at_any_batch_and_length(changes, dtype, tokenizer, tmp_path):
    model = random_model(changes | {"model.vocab_size": 384}).to(dtype).float()
    export_onnx(held(model, tokenizer), tmp_path, dtype)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    logits = onnx_logits(tmp_path)
    for shape in [(1, 1), (2, 3), (5, 1), (1, 8), (3, 70)]:
        ids = torch.randint(VOCAB, shape)
        assert_close(logits(ids), model.logits(ids)[..., :VOCAB], rtol=0, atol=1e-4)
    assert Tokenizer.load(tmp_path).fingerprint == tokenizer.fingerprint
    assert bytes(ROOT) not in (tmp_path / "model.onnx").read_bytes()
    assert (tmp_path / "model.onnx.data").stat().st_size < 1.1 * dtype.itemsize * sum(
        map(torch.numel, model.parameters())
    )


@pytest.mark.peer
@pytest.mark.parametrize(
    "changes",
    [
        MOE,
        MOE | {"model.top_k": 1, "model.moe_every": 1, "model.num_layers": 5, "model.tie_embeddings": True},
        MOE | {"model.num_experts": 128, "model.qk_norm": False},
        MOE | {"model.num_layers": 3, "model.nope_every": 0, "model.rope_scaling.high_freq_factor": 1.0},
        MOE | {"model.num_layers": 1, "model.moe_every": 1},
        DENSE,
        DENSE | {"model.num_layers": 2},
        DENSE | {"model.qk_norm": False},
        LLAMA,
        LLAMA | {"model.tie_embeddings": True},
    ],
)
def test_llama_cpp_gives_our_logits(changes, tokenizer, tmp_path):
    model = random_model(changes)
    export_gguf(held(model, tokenizer), tmp_path / "model.gguf", torch.float32)
    ids, logits = llama_cpp_logits(tmp_path / "model.gguf", prompt := "".join(PROMPTS))
    assert ids == tokenizer.encode_prompt(prompt)
    assert_close(logits, model.logits(torch.tensor([ids]))[0, -1, :VOCAB], rtol=0, atol=1e-4)


@pytest.mark.peer
def test_llama_cpp_chunks_and_sharpens_as_we_do(tokenizer, tmp_path):
    model = random_model(DENSE | {"model.num_heads": 2}).requires_grad_(False)
    export_gguf(held(model, tokenizer, 8448), tmp_path / "model.gguf", torch.float32)
    ids, logits = llama_cpp_logits(tmp_path / "model.gguf", "".join(map(str, np.arange(8200) ** 2 // 7 % 10)) + "x")
    assert len(ids) > 8193
    assert_close(logits, model.logits(torch.tensor([ids]))[0, -1, :VOCAB], rtol=0, atol=2e-3)


@pytest.mark.peer
@pytest.mark.parametrize("split", ["ours", "bytes", "llama3", "gpt2"])
def test_llama_cpp_splits_text_as_we_do(split, tmp_path):
    texts = [path.read_text("utf-8") for path in (Path(__file__), ROOT / "README.md")]
    tokenizer = train_bpe(texts, MIN_VOCAB if split == "bytes" else 2000)
    if split == "gpt2":
        tokenizer.backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if split == "llama3":
        tokenizer.backend.pre_tokenizer[0] = pre_tokenizers.Split(tokenizers.Regex(_LLAMA3_PATTERN), "isolated")
    model = random_model(LLAMA | {"model.vocab_size": 2000})
    export_gguf(held(model, tokenizer), tmp_path / "model.gguf", torch.float32)
    with llama_server(tmp_path / "model.gguf") as ask:
        for text in texts:
            assert ask("/tokenize", content=text, add_special=True, parse_special=False) == tokenizer.encode_prompt(
                text
            )


@pytest.mark.peer
@pytest.mark.parametrize("source", [DENSE, MOE, "HuggingFaceTB/SmolLM2-135M"], ids=["dense", "moe", "smollm2"])
def test_a_trained_model_gives_the_same_greedy_tokens_in_both_runtimes(source, shards, tmp_path):
    if isinstance(source, dict):
        run = {"out": str(tmp_path / "run"), "data.path": str(shards.folder), "train.steps": 60}
        train(given(source | run), CPU)
        source = run["out"]
    stored = open_model(source)
    export_gguf(stored, tmp_path / "model.gguf", torch.float32)
    export_onnx(stored, tmp_path / "onnx", torch.float32)
    ours, theirs = loaded(stored).logits, onnx_logits(tmp_path / "onnx")
    with llama_server(tmp_path / "model.gguf") as ask:
        for prompt in PROMPTS:
            expected = greedy(ours, stored, prompt, 16)
            assert greedy(theirs, stored, prompt, 16) == expected
            assert ask("/tokenize", content=prompt, add_special=True) == prompt_ids(stored.tokenizer, prompt)
            assert ask("/completion", prompt=prompt, n_predict=16, temperature=0, return_tokens=True) == expected
