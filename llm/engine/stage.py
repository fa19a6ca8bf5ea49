"""What an engine runs for one micro-batch: some of the decoder's layers, and their part of the objective."""

from typing import Any

import torch
from torch import Tensor, nn

from llm.config.schema import RunConfig
from llm.model.decoder import Decoder
from llm.model.moe import balance_loss


class Tally:
    """The divisors of a step, and what this rank has summed in it so far."""

    def __init__(self, loads_LE: Tensor, num_targets: Tensor | int = 1, num_tokens: int = 1, scale: int = 1) -> None:
        self.loads_LE, self.num_targets, self.num_tokens, self.scale = loads_LE, num_targets, num_tokens, scale
        self.nats = torch.zeros((), dtype=torch.float64, device=loads_LE.device)
        self.counts_LE = torch.zeros_like(loads_LE)
        # If asked for: the summed squares of the stream after the embedding and after each block.
        self.squares: Tensor | None = None


class Stage(nn.Module):
    tally: Tally

    def __init__(self, model: Decoder, config: RunConfig) -> None:
        super().__init__()
        self.model = model
        moe_layers = config.model.moe_layers
        own = [row for row, layer in enumerate(moe_layers) if str(layer) in model.layers]
        self._rows = slice(own[0], own[-1] + 1) if own else slice(0)
        self._balance_weight = config.optim.balance_weight * len(own) / max(len(moe_layers), 1)
        if model.is_first:
            model.layers["0"].register_forward_pre_hook(lambda block, args: self._measure(0, args[0]))
        for name, block in model.layers.items():
            block.register_forward_hook(lambda block, args, out, row=int(name) + 1: self._measure(row, out[0]))

    def forward(
        self,
        x_BTD: Tensor | None = None,
        *,
        tokens_BT: Tensor,
        targets_BT: Tensor,
        positions_BT: Tensor | None = None,
        **images: Tensor,
    ) -> Tensor:
        """The residual stream or, from the last stage, the number to differentiate."""
        tally = self.tally
        x_BTD = self.model.embed(tokens_BT, **images) if images else x_BTD
        out, stats = self.model(tokens_BT, targets_BT, positions_BT, x_BTD)
        if self.model.is_last:
            tally.nats += out.detach()
            out = out / tally.num_targets * tally.scale
        if stats is None:
            return out
        tally.counts_LE[self._rows] += stats[:, 0].detach()
        balance = balance_loss(stats[:, 1], tally.loads_LE[self._rows], tally.num_tokens)
        balance = balance * (self._balance_weight * tally.scale)
        return out + balance if self.model.is_last else _AlsoMinimize.apply(out, balance)

    def _measure(self, row: int, x_BTD: Tensor) -> None:
        if self.tally.squares is not None:
            self.tally.squares[row] += torch.linalg.vector_norm(x_BTD.detach(), dim=-1).float().square().sum()


class _AlsoMinimize(torch.autograd.Function):
    """Passes the stream on. Its backward pass also starts that of a loss, which so never has to leave its stage."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, torch.ones((), device=grad.device)
