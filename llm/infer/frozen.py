"""The decoder with its weights fixed: matrices that share an input are joined, and all are packed or quantized."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llm.config.schema import ModelConfig
from llm.kernels import attention, experts
from llm.kernels.matrices import Int4, Int8, Int8Embedding, Matrix
from llm.model.attention import Attention, Context
from llm.model.cache import Cache
from llm.model.decoder import Block, Decoder, Kernels
from llm.model.moe import MoE, SwiGLU

GATHER_CHOICES = 16  # up to this many, a GPU picks each choice's expert without the host

Read = Callable[[str, Tensor], Tensor]  # fills a tensor with the parameter of this name
Pack = Callable[..., Matrix]  # joins these parameters into a matrix


class FrozenDecoder(Decoder):
    """Reads and packs one matrix at a time, so the unquantized model is never in memory."""

    def __init__(self, config: ModelConfig, read: Read, like: Tensor, kind: type[Matrix] = Matrix) -> None:
        with torch.device("meta"):
            super().__init__(config, Kernels(attention.fused))
        names: dict[Tensor, str] = {param: name for name, param in self.named_parameters()}

        def load(*params: Tensor) -> Tensor:
            parts = [read(names[param], like.new_empty(param.shape)) for param in params]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        def pack(*params: Tensor) -> Matrix:
            return kind(load(*params))

        def join(plain: SwiGLU, norm: nn.RMSNorm) -> JoinedSwiGLU:
            gate, up, down = (load(linear.weight) for linear in (plain.gate, plain.up, plain.down))
            if kind is Int8:
                factors_F = balance(gate, up, down, load(norm.weight))
                up, down = up / factors_F[:, None], down * factors_F
            return JoinedSwiGLU(kind(torch.cat([gate, up])), kind(down))

        for block in self.layers.values():
            assert isinstance(block, Block)
            block.attention = JoinedAttention(block.attention, pack)
            ffn, norm = block.ffn, block.ffn_norm
            joined = ChosenExperts(ffn, join(ffn.shared, norm), pack) if isinstance(ffn, MoE) else join(ffn, norm)
            block.add_module("ffn", joined)
            for name in ("attention_norm", "ffn_norm") if like.is_cpu else ():
                block.add_module(name, ShortNorm(load(block.get_parameter(f"{name}.weight")), config.norm_eps))
        self._load_ends(load, Int8 if kind is Int4 else kind)
        rest = {name: load(param) for name, param in self.named_parameters() if param in names}
        self.load_state_dict(rest, strict=False, assign=True)
        self.requires_grad_(False)

    def _load_ends(self, load: Callable[..., Tensor], kind: type[Matrix]) -> None:
        """The embedding and the head keep eight bits at least: four cost them far more than they do a block."""
        table = load(self.embedding.weight)
        embedding = Int8Embedding(table) if kind is Int8 else nn.Embedding.from_pretrained(table)
        head = kind(load(self.head.weight) if self.head else table)
        if not self.head and isinstance(embedding, Int8):
            head.packed, head.scales = embedding.packed, embedding.scales
        self.embedding, self.head = embedding, head  # type: ignore[assignment]

    def _contexts(self, tokens_BT: Tensor, positions_BT: Tensor | None, cache: Cache | None) -> dict[bool, Context]:
        """Spreads the rotation over whole heads, [2, B, T, 1, C], once for all layers."""
        contexts = super()._contexts(tokens_BT, positions_BT, cache)
        cos, sin = contexts[True].position_effect.unbind(-2)
        spread = torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])
        return contexts | {True: contexts[True]._replace(position_effect=spread)}

    def unembed(self, hidden: Tensor) -> Tensor:
        assert self.head is not None
        return self.head(hidden)


class ShortNorm(nn.Module):
    """RMSNorm in half as many operations as a CPU's own. For one token, only their number counts."""

    def __init__(self, gains: Tensor, eps: float) -> None:
        super().__init__()
        root = len(gains) ** 0.5
        self.gains, self.floor = root * gains.float(), torch.tensor(root * eps**0.5)

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        lengths = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).hypot_(self.floor)
        return (wide * self.gains).div_(lengths).type_as(x)

    __call__ = forward  # as in `Matrix`


class JoinedAttention(Attention):
    def __init__(self, plain: Attention, pack: Pack) -> None:
        nn.Module.__init__(self)
        self.uses_rope, self.qk_norm, self.core = plain.uses_rope, plain.qk_norm, plain.core
        self.head_dim, self.eps = plain.head_dim, plain.eps
        self.num_heads, self.num_groups = (x.out_features // plain.head_dim for x in (plain.query, plain.key))
        self.joined = pack(plain.query.weight, plain.key.weight, plain.value.weight)
        self.output = pack(plain.output.weight)  # type: ignore[assignment]

    def project(self, x_BTD: Tensor, position_effect: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        heads = self.joined(x_BTD).view(*x_BTD.shape[:2], -1, self.head_dim)
        qk, v = heads.split_with_sizes([self.num_heads + self.num_groups, self.num_groups], 2)
        if self.qk_norm:
            qk = F.rms_norm(qk, (self.head_dim,), eps=self.eps)
        if self.uses_rope:
            (cos, sin), exact = position_effect.unbind(), qk.float()
            qk = (exact * cos).addcmul_(exact.roll(self.head_dim // 2, -1), sin).type_as(v)
        q, k = qk.split_with_sizes([self.num_heads, self.num_groups], 2)
        return q if self.uses_rope else (q * position_effect).type_as(k), k, v

    __call__ = Attention.forward


class JoinedSwiGLU(nn.Module):
    def __init__(self, gate_up: Matrix, down: Matrix) -> None:
        super().__init__()
        self.gate_up, self.down = gate_up, down

    def forward(self, x: Tensor, expert: int | Tensor | None = None) -> Tensor:
        return self.down(experts.swiglu(self.gate_up(x, expert)), expert)

    __call__ = forward


class ChosenExperts(nn.Module):
    """Reads the weights of no expert but the chosen ones."""

    def __init__(self, plain: MoE, shared: JoinedSwiGLU, pack: Pack) -> None:
        super().__init__()
        self.router, self.shared = plain.router, shared
        self.experts = JoinedSwiGLU(pack(plain.experts.gate_up), pack(plain.experts.down))

    def forward(self, x_BTD: Tensor) -> tuple[Tensor, None]:
        x_ND = x_BTD.flatten(0, 1)
        routing, _ = self.router(x_ND)
        rows, choices = experts.scored_rows(x_ND, routing), routing.experts_NK.flatten()
        if torch.compiler.is_compiling() or (x_ND.is_cuda and len(rows) <= GATHER_CHOICES):
            out = torch.cat([self.experts(*pair) for pair in zip(rows.split(1), choices.split(1), strict=True)])
        elif len(rows) == 1:
            out = self.experts(rows, int(choices))
        else:
            order = choices.argsort(stable=True)
            groups = enumerate(rows[order].split(routing.counts_E.tolist()))
            out = torch.empty_like(rows)
            out[order] = torch.cat([self.experts(group, expert) for expert, group in groups if len(group)])
        return (self.shared(x_ND) + experts.sum_choices(out, routing)).view_as(x_BTD), None


def balance(gate_FD: Tensor, up_FD: Tensor, down_DF: Tensor, gain_D: Tensor) -> Tensor:
    """A power of two for each hidden channel, to move from `up`, where a row's scale takes it for free, into `down`.

    A few channels of a trained model carry values a thousand times the others', and multiply the rounding errors of
    their columns in `down`. The lengths of their rows give them away, so no sample of text is needed.
    """
    gate, up = gate_FD.float() * gain_D, up_FD.float() * gain_D
    power_F = gate.square().sum(1) * up.square().sum(1) + 2 * (gate * up).sum(1).square()
    exponents_F = (power_F / down_DF.float().square().sum(0)).log2() / 4
    return (exponents_F - exponents_F.nanmedian()).nan_to_num(0, 0, 0).clamp(-3, 3).round().exp2().type_as(up_FD)
