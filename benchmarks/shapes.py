"""The models that are raced. Every contestant gets the same active size and the same tokens in a step."""

from dataclasses import dataclass

from llm.config.load import build_config
from llm.config.schema import RunConfig


@dataclass(frozen=True)
class Shape:
    dim: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    expert_dim: int
    top_k: int
    seq_len: int
    batch_size: int
    micro_batch_size: int
    # The race to a loss: the length of the peers' runs (0 for no race), and a batch that suits so short a run.
    peer_steps: int
    race_batch_size: int
    num_experts: int = 16

    def config(self, data: str, dense: bool, settings: dict[str, object]) -> RunConfig:
        sizes = ("dim", "num_layers", "num_heads", "num_kv_heads", "expert_dim", "top_k")
        return build_config(
            {f"model.{name}": getattr(self, name) for name in sizes}
            | {
                "out": "unused",
                "model.ffn_dim": (self.top_k + 1) * self.expert_dim,
                "model.num_experts": 0 if dense else self.num_experts,
                "data.path": data,
                "data.seq_len": self.seq_len,
                "train.batch_size": self.batch_size,
                "train.micro_batch_size": self.micro_batch_size,
                "train.precision": "bf16",
                "train.recompute": "none",
                "eval.tokens": 25 * self.race_batch_size * self.seq_len,
            }
            | settings
        )


# Nothing is tuned on w256 or w2048. w384-short has only 256 tokens an expert in a step, the hardest case for an MoE.
# w256-deep has Llama 4 Scout's proportions, in which the experts outweigh attention and the head.
SHAPES = {
    # dim, layers, heads, kv heads, expert width, top k, sequence, batch, micro-batch, race steps, race batch
    "cpu": {
        "w128": Shape(128, 4, 2, 1, 192, 1, 256, 64, 64, 1000, 16),
        "w192": Shape(192, 4, 3, 1, 256, 1, 256, 64, 64, 1000, 16),
        "w384": Shape(384, 4, 6, 2, 512, 1, 512, 32, 32, 1000, 8),
        "w256": Shape(256, 4, 4, 2, 224, 2, 1024, 16, 16, 1000, 4),
        "w384-short": Shape(384, 4, 6, 2, 512, 1, 512, 8, 8, 0, 8),
        "w256-deep": Shape(256, 12, 4, 1, 416, 1, 256, 64, 64, 0, 16),
    },
    "cuda": {
        "w768": Shape(768, 12, 6, 2, 1024, 1, 2048, 64, 32, 1000, 32),
        "w1536": Shape(1536, 8, 12, 4, 2048, 1, 2048, 64, 16, 1000, 16),
        "w2048": Shape(2048, 6, 16, 4, 1792, 2, 4096, 32, 8, 1000, 8),
    },
}
# For trying the whole procedure quickly on any device. Its figures mean nothing.
REHEARSAL = {"toy": Shape(64, 1, 2, 1, 32, 1, 64, 4, 2, 20, 4)}
VOCAB_SIZES = {"cpu": 8192, "cuda": 32768}
