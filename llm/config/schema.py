"""Every setting of a run, with its default and its meaning. The config reference is generated from this file."""

import re
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from llm.errors import UserError
from llm.files import user_path

# The default of a setting that follows from the others. It is typed Any because `llm.plan.recipe` replaces every
# one before a run starts, so the rest of the code sees plain numbers.
AUTO: Any = "auto"

SUFFIXES = {"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise UserError("write a number")
    return value


def parse_size(value: Any) -> Any:
    """Read 2e9, 2B and 2_000_000_000 as the same integer."""
    if not isinstance(value, str):
        return _not_boolean(value)
    text = value.strip().upper()
    scale = SUFFIXES.get(text[-1:], 1)
    try:
        number = Decimal(text[:-1] if scale > 1 else text) * scale
        if number.is_finite() and number.adjusted() < 40 and number == int(number):
            return int(number)
    except InvalidOperation:
        pass
    raise UserError("write a whole number, such as 2000, 2e9 or 2B")


def _without_secrets(url: str) -> str:
    if re.search(r"://.*:.*@|https?://[^/]*@|://.*\?.*=", url):
        raise UserError("this would be saved and logged, so give credentials in the environment instead")
    return url if "://" in url else str(user_path(url))


Count = Annotated[int, BeforeValidator(parse_size), Field(ge=1)]
CountOrZero = Annotated[int, BeforeValidator(parse_size), Field(ge=0)]
Positive = Annotated[float, BeforeValidator(_not_boolean), Field(gt=0)]
NonNegative = Annotated[float, BeforeValidator(_not_boolean), Field(ge=0)]
PathText = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True), AfterValidator(lambda p: str(user_path(p)))]
Url = Annotated[str, Field(min_length=1), AfterValidator(_without_secrets)]
Precision = Literal["bf16", "fp32", "fp16", "fp8"]
Recompute = Literal["none", "selective", "full"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _auto_is_the_default(cls, fields: Any) -> Any:
        if fields is None:  # a YAML heading with nothing under it
            return {}
        if not isinstance(fields, dict):
            return fields
        automatic = {name for name, field in cls.model_fields.items() if field.default == AUTO}
        return {name: value for name, value in fields.items() if not (value == AUTO and name in automatic)}

    def but(self, **changes: Any) -> Self:
        """A copy with these values, which are not validated."""
        return self.model_copy(update=changes)

    def fill(self, **defaults: Any) -> Self:
        """A copy in which these values stand wherever the setting is still `auto`."""
        return self.model_copy(update={name: value for name, value in defaults.items() if getattr(self, name) == AUTO})

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(warnings=False)


class RopeScaling(Section):
    factor: Positive
    """How much the slowest rotations are slowed (Llama 3's rule)."""
    low_freq_factor: Positive = 1.0
    """Rotations with fewer turns than this in the original context are slowed in full."""
    high_freq_factor: Positive = 1.0
    """Rotations with more turns than this are left alone."""
    original_context: Count = 8192
    """The context length before scaling."""


class VisionConfig(Section):
    dim: Count
    """Width of the image encoder. A model without `model.vision` reads only text."""
    num_layers: Count
    """Number of its blocks."""
    num_heads: Count = AUTO
    """Its attention heads. Auto: as near to 64 channels each as the width allows."""
    adapter_dim: Count = AUTO
    """Width of the adapter between encoder and decoder. Auto: `model.dim`, at most 4096."""
    tile_size: Count = 336
    """Images are cut into square tiles of this many pixels a side, and each is encoded on its own."""
    patch_size: Count = 14
    """Pixels along a patch's side. Each square of 2 x 2 patches becomes one token."""
    max_tiles: Annotated[Count, Field(le=1024)] = 16
    """The most tiles in an image; a larger one is shrunk. An image of several also gets a thumbnail tile."""
    rope_theta: Positive = 10_000.0
    """Base of the encoder's RoPE frequencies."""
    frozen: bool = False
    """Keep the encoder's weights as they are. The adapter and the projector still learn."""

    @property
    def patches_per_side(self) -> int:
        return self.tile_size // self.patch_size

    @property
    def tokens_per_tile(self) -> int:
        return self.patches_per_side**2 // 4


class ModelConfig(Section):
    dim: Count
    """Width of the residual stream."""
    num_layers: Count
    """Number of blocks."""
    num_heads: Count = AUTO
    """Query heads. Auto: heads of 64 channels, or 128 from `dim` 1024."""
    num_kv_heads: Count = AUTO
    """Key/value heads. Auto: up to four query heads share each."""
    head_dim: Count = AUTO
    """Channels in a head. Auto: `dim / num_heads`, if that is given."""
    ffn_dim: Count = AUTO
    """Hidden width of dense layers. Auto: about 8/3 of `dim`."""
    expert_dim: Count = AUTO
    """Hidden width of each expert, the shared one too. Auto: `ffn_dim / (top_k + 1)`."""
    num_experts: CountOrZero = 0
    """Routed experts in an MoE layer; 0 is a dense model."""
    top_k: Count = 1
    """Routed experts that each token visits."""
    moe_every: Count = 1
    """Every n-th layer is MoE and the others are dense."""
    nope_every: CountOrZero = 4
    """Every n-th layer has no RoPE and attends across chunks; 0 is none."""
    attention_chunk: Count | None = 8192
    """RoPE layers attend within chunks of this many tokens; null is no limit."""
    qk_norm: bool = True
    """Normalise queries and keys on RoPE layers."""
    temperature_floor: Count = 8192
    """Layers without RoPE sharpen their attention after each this many tokens."""
    temperature_scale: NonNegative = 0.1
    """Strength of that sharpening; 0 is none."""
    rope_theta: Positive = 500_000.0
    """Base of the RoPE frequencies."""
    rope_scaling: RopeScaling | None = None
    """Slows rotations for long contexts."""
    norm_eps: Positive = 1e-5
    """Epsilon of every RMS norm."""
    tie_embeddings: bool = False
    """Use the embedding as the output head."""
    vocab_size: Count = AUTO
    """Auto: the size of the shards' tokenizer. A larger value adds rows that are never generated."""
    vision: VisionConfig | None = None
    """An encoder that turns images into tokens among the text."""

    def is_moe(self, layer: int) -> bool:
        return self.num_experts > 0 and (layer + 1) % self.moe_every == 0

    def uses_rope(self, layer: int) -> bool:
        return self.nope_every == 0 or (layer + 1) % self.nope_every != 0

    def num_moe_layers(self, layers: range) -> int:
        return layers.stop // self.moe_every - layers.start // self.moe_every if self.num_experts else 0

    @property
    def moe_layers(self) -> list[int]:
        return [layer for layer in range(self.num_layers) if self.is_moe(layer)]


class Source(Section):
    path: PathText
    weight: NonNegative = 1.0


class Stage(Section):
    from_step: Annotated[Count, Field(ge=2)]
    weights: list[NonNegative]


class DataConfig(Section):
    path: PathText | None = None
    """A folder written by `llm shard`."""
    sources: list[Source] = []
    """Several such folders instead, as `[{path, weight}, ...]`. A weight is a share of the sequences."""
    stages: list[Stage] = []
    """Later weights, as `[{from_step, weights}, ...]`, with one weight for each source."""
    seq_len: Count = AUTO
    """Tokens in a sequence. Auto: grows with `model.dim`, from 256 to 8192."""
    mask_documents: bool = False
    """Keep attention within each document, and restart positions there."""
    image_share: Annotated[NonNegative, Field(le=1)] = AUTO
    """The share of tokens that are image patches, for estimates of time. Auto: that of the shards, or else 0.25."""

    @property
    def paths(self) -> list[str]:
        return [self.path] if self.path else [source.path for source in self.sources]

    def weights_at(self, step: int) -> list[float]:
        first = [source.weight for source in self.sources] or [1.0]
        return next((stage.weights for stage in reversed(self.stages) if stage.from_step <= step), first)


class TrainConfig(Section):
    steps: Count | None = AUTO
    """Optimizer steps. Give one of `steps`, `tokens` and `minutes`. Auto: 20 tokens a parameter, at most 4 passes."""
    tokens: Count | None = None
    """Tokens to train on, rounded up to whole steps."""
    minutes: Positive | None = None
    """Wall time from the end of the first step. The whole schedule is fitted into it."""
    max_passes: Positive | None = None
    """Shorten the run, schedule and all, so that it reads the data at most this many times."""
    stop_at_step: Count | None = None
    """Save and stop early. The schedule does not change."""
    batch_size: Count = AUTO
    """Sequences in an optimizer step, over all ranks. Auto: grows with the run's length."""
    micro_batch_size: Count = AUTO
    """The most sequences that a rank runs at once. It changes speed and memory, not the result."""
    precision: Precision = AUTO
    """Of the computation: bf16, fp32, fp16 or fp8. Auto: bf16, or without it fp16 on a GPU and fp32 on a CPU."""
    recompute: Recompute = AUTO
    """Activation checkpointing. `selective` keeps matmul and attention results, `full` only each block's input."""
    compile: bool = AUTO
    """Compile the blocks and the loss. Auto: whenever the run is long enough to repay it."""


class OptimConfig(Section):
    name: Literal["muon", "adamw"] = "muon"
    """What updates the matrices in the blocks. Embeddings, head, routers and norms always take AdamW."""
    lr: NonNegative = AUTO
    """Peak learning rate of those matrices, on AdamW's scale for both optimizers. The others are multiples of it."""
    weight_decay: NonNegative = AUTO
    """Each step shrinks the matrices by `lr * weight_decay`. Norm gains never decay."""
    schedule: Literal["wsd", "cosine"] = "wsd"
    """After the warm-up: hold, then decay linearly (`wsd`), or follow a cosine."""
    warmup_steps: CountOrZero = AUTO
    """Steps of linear warm-up."""
    decay_fraction: Annotated[NonNegative, Field(le=1)] = AUTO
    """The last part of the run, over which the rate decays to zero."""
    clip: NonNegative = 1.0
    """Largest gradient norm; 0 turns clipping off."""
    expert_every: Count = AUTO
    """Muon updates the routed experts every this many steps, from all their gradients. Auto: keeps its cost low."""
    balance_weight: NonNegative = AUTO
    """Weight of the loss that evens out the experts' loads."""


class ParallelConfig(Section):
    engine: Literal["fsdp", "zero1", "zero2", "zero3"] = "fsdp"
    """FSDP2, or a stage of DeepSpeed's ZeRO. The axes below belong to `fsdp`; the ranks that they leave over shard."""
    replicate: Count = 1
    """Copies of the sharded model. As many as there are ranks is plain data parallelism."""
    tensor: Count = 1
    """Ranks that split the heads, the hidden widths and the vocabulary, and between those the sequence."""
    expert: Count | Literal["max"] = 1
    """Ranks that divide the experts among them and exchange tokens. `max`: as many as the experts and ranks allow."""
    context: Count = 1
    """Ranks that split each sequence."""
    pipeline: Count = 1
    """Ranks that split the layers."""
    interleave: Count = 1
    """Pipeline stages on each rank. More than one shortens the idle time, at the price of more messages."""
    offload: bool = False
    """Keep FP32 weights and optimizer state in the host's memory, and update them there."""
    timeout_minutes: Annotated[Positive, Field(le=1e6)] = 10.0
    """How long a rank waits for the others before it ends with an error."""


class CheckpointConfig(Section):
    every: Count | None = AUTO
    """Steps between checkpoints; null goes by `minutes`. The last step is always saved. Auto: null."""
    minutes: Positive = AUTO
    """Wall time between checkpoints, when `every` is null. Auto: 15."""
    keep: Count = AUTO
    """How many of the latest checkpoints are kept. Auto: 3."""
    best: bool = True
    """Also save at each validation that is the best so far, and keep the best checkpoint."""
    mirror: Url | None = None
    """An fsspec URL, such as `s3://bucket/run`, that gets a copy of each checkpoint. A run resumes from it too."""


class EvalConfig(Section):
    every: Count = AUTO
    """Steps between validations. The last step is always validated. Auto: about ten in a run."""
    tokens: Count = AUTO
    """The most tokens that a validation reads, always the same ones. Auto: about 3% of the run's time."""
    patience: Count | None = None
    """End the run after this many validations in a row without a new best loss."""
    tasks: list[str] = []
    """Tasks of lm-evaluation-harness, or YAML files of such tasks, to score at each validation."""
    task_items: Count | None = 500
    """The most items of each task that are scored; null is all."""


class GuardConfig(Section):
    patience: Annotated[Count, Field(ge=2, le=1000)] | None = 10
    """Steps after which a loss spike counts as lasting. Null: only gradients that are not finite cause a rollback."""
    rollbacks: CountOrZero = 3
    """Rollbacks that are tried at one place in the run before it stops."""


class LogConfig(Section):
    wandb: Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)] | None = None
    """A Weights & Biases project to log to."""
    tensorboard: bool = False
    """Write TensorBoard's files to `tensorboard/` in the run folder."""
    every: Count = AUTO
    """Steps between records of each layer's gradients, activations and expert loads. Auto: about 200 in a run."""
    sample_tokens: Annotated[CountOrZero, Field(le=1024)] = 32
    """Length of the sample text that is recorded now and then; 0 is none."""


class PlanConfig(Section):
    tokens_per_s: Positive | None = None
    """The speed that `llm plan` expects. The run says how it compares."""
    memory_gib: Positive | None = None
    """The peak memory that it expects."""
    loss: Positive | None = None
    """The last validation loss that it expects, if it had a law fitted to your runs."""


class RunConfig(Section):
    out: PathText
    """The run folder. Training resumes if it holds a checkpoint."""
    seed: CountOrZero = 0
    """Decides the initial weights and the order of the data."""
    init_from: PathText | None = None
    """A MODEL whose weights a new run starts from. It sets `model.*`."""
    cooldown_from: PathText | None = None
    """A checkpoint of another run. This one continues from it, with a rate that falls to zero at this run's end."""
    model: ModelConfig
    data: DataConfig
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    guard: GuardConfig = GuardConfig()
    log: LogConfig = LogConfig()
    plan: PlanConfig = PlanConfig()

    @property
    def tokens_per_step(self) -> int:
        return self.train.batch_size * self.data.seq_len
