import pytest

from llm.config.load import load_config
from llm.errors import UserError
from llm.plan.recipe import Setting, resolve
from tests.support import DEVICE

NEEDED = ["out=run", "data.path=shards"]


@pytest.mark.parametrize("text", ["2e9", "2B", "2b", "2_000_000_000", "2000M", "0.002T", "2.0e+9"])
def test_sizes(text):
    assert load_config("tiny", [*NEEDED, f"train.tokens={text}"]).train.tokens == 2_000_000_000


def test_a_file_as_people_type_it(tmp_path):
    text = "\ufeffout: 2027\r\nmodel: {dim: 64, num_layers: '2'}\r\ndata.path: x\r\ntrain:\r\noptim:\r\n  lr: 3e-4\r\n"
    (tmp_path / "a.yaml").write_text(text + "eval: {every: auto}", "utf-8")
    config = load_config(str(tmp_path / "a.yaml"), ["data.path=1e3: #x"])
    assert (config.out, config.model.num_layers, config.optim.lr, config.data.path) == ("2027", 2, 3e-4, "1e3: #x")


def test_a_length_on_the_command_line_replaces_the_files(tmp_path):
    (tmp_path / "a.yaml").write_text("model: {dim: 64, num_layers: 2}\ntrain: {steps: 5}")
    config = resolve(load_config(str(tmp_path / "a.yaml"), [*NEEDED, "train.tokens=1M"]), Setting(DEVICE, 1, 300))
    assert (config.train.steps, config.train.tokens) == (None, 10**6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.num_layer=2", "Did you mean model.num_layers"),
        ("train.lr=0.1", "Did you mean optim.lr"),
        ("trian.steps=1", "Did you mean train.steps"),
        ("steps", "Write key=value"),
        ("model=3", "is a section"),
        ("train.steps=1.5", "train.steps=1.5"),
        ("train.steps=true", "train.steps=True"),
        ("train.steps=null", "no length"),
        ("optim.lr=nan", "optim.lr"),
        ("optim.lr=yes", "write a number"),
        ("optim.name=adamw optim.expert_every=2", "belongs to optim.name=muon"),
        ("train.steps=5 train.tokens=5", "Keep one"),
        ("model.num_kv_heads=3", r"one of \[1, 2, 4\]"),
        ("model.num_heads=6", "does not divide model.dim=128"),
        ("model.head_dim=7", "is odd"),
        ("model.top_k=5", "exceeds model.num_experts"),
        ("model.expert_dim=100", "Use 104"),
        ("model.moe_every=9", "no MoE layer"),
        ("model.vocab_size=299", "smaller than the shards' tokenizer"),
        ("train.batch_size=10", "Use 8 or 12"),
        ("data.seq_len=1M", "too few for one sequence"),
        ("optim.schedule=cosine optim.decay_fraction=0.2", "belongs to optim.schedule=wsd"),
        ("parallel.expert=most", "or max"),
        ("checkpoint.mirror=s3://key:sec/ret@bucket", "credentials"),
        ("checkpoint.mirror=https://token@host/run", "credentials"),
        ("checkpoint.mirror=sftp://me:secret@host/run", "^checkpoint.mirror: .* credentials"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises(UserError, match=message):
        resolve(load_config("tiny", NEEDED + overrides.split()), Setting(DEVICE, 4, 300, 10**5))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [", "not valid YAML"),
        ("- a", "must hold settings"),
        ("out: a\nout: b", "appears twice"),
        ("{}", "out is req"),
    ],
)
def test_a_broken_file_is_named(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(str(tmp_path / "a.yaml"))
