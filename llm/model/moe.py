"""The feed-forward layers: SwiGLU, and a mixture of them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llm.config.schema import ModelConfig
from llm.kernels.experts import Dispatcher, Routing, router_logits


class SwiGLU(nn.Module):
    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.gate = nn.Linear(dim, hidden_dim, bias=False)
        self.up = nn.Linear(dim, hidden_dim, bias=False)
        self.down = nn.Linear(hidden_dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Router(nn.Module):
    """Choose K of E experts for each token and score each choice."""

    def __init__(self, dim: int, num_experts: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.weight = nn.Parameter(torch.empty(num_experts, dim))

    def forward(self, x_ND: Tensor) -> tuple[Routing, Tensor]:
        """Also returns each expert's probability, summed over the tokens, for the balancing loss."""
        logits_NE = router_logits(x_ND, self.weight)
        experts_NK = logits_NE.detach().topk(self.top_k, dim=-1).indices
        chosen_NKE = experts_NK[..., None] == torch.arange(len(self.weight), device=x_ND.device)
        scores_NK = (logits_NE[:, None] * chosen_NKE).sum(-1).sigmoid().type_as(x_ND)
        return Routing(experts_NK, scores_NK, chosen_NKE.sum((0, 1))), logits_NE.softmax(-1).sum(0)


class Experts(nn.Module):
    """The weights of E SwiGLUs, stacked. Each matrix is [out, in], and `gate_up` holds the gate's rows first."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_up = nn.Parameter(torch.empty(config.num_experts, 2 * config.expert_dim, config.dim))
        self.down = nn.Parameter(torch.empty(config.num_experts, config.dim, config.expert_dim))
        self._shapes = (self.gate_up.shape[1:], self.down.shape[1:])

    def matrices(self) -> tuple[Tensor, Tensor]:
        """The parameters may have been joined into rows, which can be shared out evenly."""
        return self.gate_up.view(-1, *self._shapes[0]), self.down.view(-1, *self._shapes[1])


class MoE(nn.Module):
    def __init__(self, config: ModelConfig, dispatch: Dispatcher) -> None:
        super().__init__()
        self.dispatch = dispatch
        self.router = Router(config.dim, config.num_experts, config.top_k)
        self.experts = Experts(config)
        self.shared = SwiGLU(config.dim, config.expert_dim)

    def forward(self, x_BTD: Tensor) -> tuple[Tensor, Tensor]:
        """Also returns the router's statistics, [2, E]: each expert's count of tokens and its summed probability."""
        x_ND = x_BTD.flatten(0, 1)
        routing, probs_E = self.router(x_ND)
        y_ND = self.dispatch(x_ND, routing, *self.experts.matrices(), self.shared)
        return y_ND.view_as(x_BTD), torch.stack([routing.counts_E.float(), probs_E])


def balance_loss(probs_LE: Tensor, loads_LE: Tensor, num_tokens: Tensor | int) -> Tensor:
    """Mean router probability weighted by each expert's share of the load: 1 when even, E when collapsed.

    The loads are those of the step before, over all ranks. That leaves the loss a plain sum over tokens, whose
    gradient cannot depend on how the batch is split.
    """
    return (probs_LE * loads_LE).sum(-1).mean() * loads_LE.shape[-1] / num_tokens
