"""Other libraries' models at their best settings, behind our engine's two step methods.

Each gets what ours has: compiled blocks and loss, a BF16 working copy (grouped matmuls need one) over FP32 weights
and gradients, and fused AdamW with the clipping folded in.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llm.config.schema import RunConfig
from llm.data.batches import Batch
from llm.engine.norms import squared_norm
from llm.engine.results import StepResult
from llm.interop.settings import hf_config
from llm.parallel.inputs import to_device
from llm.parallel.weights import LocalWeights
from llm.parallel.world import DTYPES, World
from llm.parallel.zero import connect_deepspeed
from llm.plan.counts import total_params

# (tokens, targets) -> the summed cross-entropy, and any loss that training adds to its mean
Forward = Callable[[Tensor, Tensor], tuple[Tensor, Tensor | float]]
BALANCE_WEIGHT = 0.01


class Peer:
    def __init__(self, name: str, config: RunConfig, world: World) -> None:
        torch.manual_seed(config.seed)
        with world.device:
            self.model, self._forward = BUILDERS[name](config)
        initial = {key: param.detach() for key, param in self.model.named_parameters()}
        self.weights = LocalWeights(self.model, DTYPES[config.train.precision], world.device)
        self._masters = {key: piece.local.copy_(initial[key]) for key, piece in self.weights.pieces().items()}
        self.weights.publish()
        groups = [
            {"params": [p for p in self._masters.values() if (p.ndim > 1) == matrix], "weight_decay": 0.1 * matrix}
            for matrix in (True, False)
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        self._device = world.device
        self._biased = [module for module in self.model.modules() if hasattr(module, "expert_bias")]

    def train_step(self, micro_batches: Sequence[Batch], lr: float) -> StepResult:
        loss = torch.zeros((), device=self._device)
        for batch in micro_batches:
            total, extra = self._forward(*to_device(batch, self._device).values())
            mean = total / batch.targets_BT.size / len(micro_batches)
            (mean + extra / len(micro_batches)).backward()
            loss += mean.detach()
        grads = self.weights.spend_grads(lambda grads: grads)
        for key, master in self._masters.items():
            master.grad = grads.pop(key).float()
        norm = squared_norm(master.grad for master in self._masters.values()).sqrt()
        result = StepResult(loss.item(), norm.item(), True, None)
        self._optimizer.grad_scale = norm if result.grad_norm > 1 else None
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.weights.publish()
        for moe in self._biased:  # torchtitan balances by nudging a bias after each step
            nudge = moe.load_balance_coeff * (moe.tokens_per_expert.mean() - moe.tokens_per_expert).sign()
            moe.expert_bias.add_(nudge - nudge.mean())
            moe.tokens_per_expert.zero_()
        return result

    @torch.no_grad()
    def eval_step(self, micro_batches: Iterable[Batch]) -> float:
        return sum(self._forward(*to_device(batch, self._device).values())[0].item() for batch in micro_batches)


class ShardedPeer(nn.Module):
    """Qwen2-MoE on several ranks, under plain FSDP2 or plain DeepSpeed as their manuals set them up."""

    def __init__(self, config: RunConfig, world: World) -> None:
        super().__init__()
        torch.manual_seed(config.seed)
        with world.device:
            self.model, self.forward = _qwen2_moe(config)
        self._device, self._zero, layers = world.device, None, list(self.model.model.layers)
        for layer in layers:  # compiled inside the hooks that gather weights, which would break the graph
            layer._compiled_call_impl, layer.forward = None, torch.compile(layer.forward, dynamic=False)
        if config.parallel.engine == "fsdp":
            from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

            for unit in (*layers, self):
                fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32, None, False))
        self._optimizer = torch.optim.AdamW(self.parameters(), betas=(0.9, 0.95), fused=True)
        if config.parallel.engine != "fsdp":
            deepspeed, stage = connect_deepspeed(world), int(config.parallel.engine[-1])
            if stage == 3:
                deepspeed.utils.set_z3_leaf_modules(self, [type(layers[0])])
                deepspeed.zero.register_external_parameter(self, self.model.lm_head.weight)
            settings = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "gradient_clipping": 1.0}
            settings["zero_optimization"] = {"stage": stage, "reduce_bucket_size": total_params(config.model)}
            self.__dict__["_zero"] = deepspeed.initialize(model=self, optimizer=self._optimizer, config=settings)[0]

    def train_step(self, micro_batches: Sequence[Batch], lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        for batch in micro_batches:
            if self._zero:
                self._zero.set_gradient_accumulation_boundary(batch is micro_batches[-1])
            total, extra = (self._zero or self)(*to_device(batch, self._device).values())
            loss = (total / batch.targets_BT.size + extra) / len(micro_batches)
            self._zero.backward(loss) if self._zero else loss.backward()
        if self._zero:
            self._zero.step()
        else:
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)
            self._optimizer.step()
            self._optimizer.zero_grad()


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")


@torch.compile
def _head_loss(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    return _cross_entropy(hidden @ head.T, targets)


def _transformers(
    config: RunConfig, model_type: str, loss: Callable[..., Tensor] = _head_loss, **fields: object
) -> tuple[nn.Module, Forward]:
    from transformers import AutoConfig, AutoModelForCausalLM

    ours = hf_config(config.model, config.data.seq_len)
    sizes = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    shared = {key: ours[key] for key in (*sizes, "rope_parameters", "max_position_embeddings", "rms_norm_eps")}
    options = {"experts_implementation": "grouped_mm"} if model_type == "qwen2_moe" else {}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shared | fields), **options)
    # Layer by layer, because compiling the whole model makes transformers build a full attention mask.
    for layer in model.model.layers if config.train.compile else ():
        layer.compile(dynamic=False)
    routers = [layer.mlp.gate for layer in model.model.layers] if model_type == "qwen2_moe" else []
    for router in routers:
        router.register_forward_hook(_note_imbalance)

    def forward(tokens: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | float]:
        hidden = model.model(tokens, use_cache=False).last_hidden_state
        extra = sum(router.imbalance for router in routers) * BALANCE_WEIGHT / max(len(routers), 1)
        return loss(hidden, model.lm_head.weight, targets), extra

    return model, forward


def _note_imbalance(router: nn.Module, inputs: object, outputs: tuple[Tensor, Tensor, Tensor]) -> None:
    logits, _, chosen = outputs
    loads = (chosen[..., None] == torch.arange(logits.shape[1], device=logits.device)).float().mean((0, 1))
    router.imbalance = len(loads) * (loads * logits.float().softmax(-1).mean(0)).sum()


def _llama(config: RunConfig) -> tuple[nn.Module, Forward]:
    return _transformers(config, "llama", intermediate_size=config.model.ffn_dim)


def _llama4(config: RunConfig) -> tuple[nn.Module, Forward]:
    fields = hf_config(config.model, config.data.seq_len)
    model, forward = _transformers(config, fields.pop("model_type"), **fields)
    for layer in model.model.layers:
        nn.init.normal_(layer.feed_forward.router.weight, std=0.02)
    return model, forward


def _qwen2_moe(config: RunConfig, loss: Callable[..., Tensor] = _head_loss) -> tuple[nn.Module, Forward]:
    model = config.model
    widths = dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), model.expert_dim)
    routing = {"num_experts": model.num_experts, "num_experts_per_tok": model.top_k}
    return _transformers(config, "qwen2_moe", loss, qkv_bias=False, **widths, **routing)


def _liger(config: RunConfig, fused_loss: bool) -> tuple[nn.Module, Forward]:
    """Qwen2-MoE with Liger's fused experts, between compiled pieces, and with or without its fused loss."""
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss
    from liger_kernel.transformers.swiglu import LigerExperts

    def liger_loss(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        return LigerFusedLinearCrossEntropyLoss(reduction="sum")(head, hidden.flatten(0, 1), targets.flatten())

    model, forward = _qwen2_moe(config, liger_loss if fused_loss else _head_loss)
    for layer in model.model.layers:
        layer.mlp.experts.forward = torch.compiler.disable(LigerExperts.forward.__get__(layer.mlp.experts))
    return model, forward


def _torchtitan(config: RunConfig) -> tuple[nn.Module, Forward]:
    """Its Llama 4 without NoPE layers, which lets it use cuDNN's attention as ours does."""
    from torchtitan.config.job_config import Compile
    from torchtitan.models.llama4 import Transformer, TransformerModelArgs
    from torchtitan.models.llama4.infra.parallelize import apply_compile
    from torchtitan.models.moe import MoEArgs

    ours = config.model
    arguments = TransformerModelArgs(
        dim=ours.dim,
        n_layers=ours.num_layers,
        n_heads=ours.num_heads,
        n_kv_heads=ours.num_kv_heads,
        vocab_size=ours.vocab_size,
        max_seq_len=config.data.seq_len,
        multiple_of=8,
        ffn_dim_multiplier=ours.expert_dim / (8 * ours.dim // 3),
        auto_scale_hidden_dim=False,
        interleave_moe_layer_step=1,
        moe_args=MoEArgs(num_experts=ours.num_experts, top_k=ours.top_k),
    )
    model = Transformer(arguments)
    with torch.no_grad():
        model.init_weights()
    assert model.layers["0"].moe.experts.w1.shape[1] == ours.expert_dim
    apply_compile(model, Compile(enable=True), ep_enabled=False)
    loss = torch.compile(_cross_entropy)
    return model, lambda tokens, targets: (loss(model(tokens), targets), 0.0)


BUILDERS: dict[str, Callable[[RunConfig], tuple[nn.Module, Forward]]] = {
    "llama": _llama,
    "llama4": _llama4,
    "llama4-eager": _llama4,
    "qwen2-moe": _qwen2_moe,
    "liger": lambda config: _liger(config, fused_loss=False),
    "liger-loss": lambda config: _liger(config, fused_loss=True),
    "torchtitan": _torchtitan,
}
