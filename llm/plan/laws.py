"""The loss that a size and a token count should reach, and the sizes that follow from it."""

import math
from dataclasses import dataclass, replace

# Repeated tokens, and parameters beyond what the text can feed, lose their worth over about this many times the
# useful amount (Muennighoff et al., "Scaling Data-Constrained Language Models").
REPEAT_SCALE, EXCESS_SCALE = 15.387756, 5.309743
# Where the law for experts was fitted, in training FLOPs, and the budget below which we give them no credit.
MOE_RANGE, MOE_NO_GAIN = (1e18, 1e21), 1e16


@dataclass(frozen=True)
class Law:
    """L = E + A / N^alpha + B / D^beta, for N parameters (embeddings included) and D tokens, which cost 6 N D."""

    E: float
    A: float
    B: float
    alpha: float
    beta: float
    flops_range: tuple[float, float] = (0.0, math.inf)  # of the runs behind it
    num_experts: int = 0  # of those runs
    seq_len: int | None = None  # of those runs, if known
    least_ratio: float = 10  # no plan gets fewer tokens for each parameter; for a fitted law, the fewest of its runs
    resamples: tuple[tuple[float, ...], ...] = ()  # the five constants, fitted to other draws of the runs

    def loss(self, params: float, tokens: float, supply: float | None = None) -> float:
        """With a `supply` of unique tokens, repeats and parameters that it cannot feed count for less."""
        if supply is not None:
            tokens = _diminished(tokens, supply, REPEAT_SCALE)
            params = _diminished(params, self.best_params(self.flops_for_tokens(supply)), EXCESS_SCALE)
        return self.E + self.A / params**self.alpha + self.B / tokens**self.beta

    def loss_range(self, params: float, tokens: float, supply: float | None = None) -> tuple[float, float] | None:
        """The middle 90% of the resamples."""
        losses = sorted(Law(e, a, b, x, y).loss(params, tokens, supply) for e, a, b, x, y in self.resamples)
        return (losses[len(losses) // 20], losses[-1 - len(losses) // 20]) if losses else None

    def best_params(self, flops: float) -> float:
        return math.exp((self._log_ratio + self.beta * math.log(flops / 6)) / (self.alpha + self.beta))

    def flops_for_params(self, params: float) -> float:
        return 6 * math.exp(((self.alpha + self.beta) * math.log(params) - self._log_ratio) / self.beta)

    def flops_for_tokens(self, tokens: float) -> float:
        return 6 * math.exp(((self.alpha + self.beta) * math.log(tokens) + self._log_ratio) / self.alpha)

    def serving(self, inference_tokens: float, flops: float) -> "Law":
        """A law whose best size for `flops` is the cheapest, for its loss, over training and inference together.

        There a parameter costs 1 + inference / 3 D times as much as in training alone (Sardana et al.).
        """
        law = self
        for _ in range(100 if inference_tokens else 0):
            wanted = self.A / (1 + inference_tokens * 2 * law.best_params(flops) / flops)
            law = replace(self, A=math.sqrt(law.A * wanted))  # half the way, or it would swing
        return law

    @property
    def _log_ratio(self) -> float:
        return math.log(self.alpha * self.A / (self.beta * self.B))


# Epoch AI's refit of the Chinchilla runs. Unlike the paper's printed constants, it agrees with the paper's own table.
CHINCHILLA = Law(E=1.81686, A=482.01, B=2085.43, alpha=0.34781, beta=0.36585, flops_range=(1.4e18, 1.3e22))


def expert_gain(sparsity: float, flops: float) -> float:
    """How many times the FLOPs a dense model needs to match one with `sparsity` times its active FFN weights.

    From the law of Ludziejewski et al., "Joint MoE Scaling Laws", held to the range in which it was fitted.
    """
    low, high = MOE_RANGE
    fitted = min(max(flops, low), high)
    dense, sparse = _moe_law(1), _moe_law(min(sparsity, 32))

    def best(law: Law) -> float:
        params = law.best_params(fitted)
        return law.loss(params, fitted / 6 / params)

    gain = (best(dense) / best(sparse)) ** (1 / dense.alpha + 1 / dense.beta)
    return gain ** min(max(math.log(flops / MOE_NO_GAIN) / math.log(low / MOE_NO_GAIN), 0), 1)


def usual_batch(tokens: float) -> float:
    """Step Law's, in tokens."""
    return 0.58 * tokens**0.571


def batch_waste(batch_tokens: float, tokens: float) -> float:
    """How many times the tokens a run needs because its batch is larger than usual.

    At the critical batch of Zhang et al., that is a fifth more than with a small one.
    """
    critical = 17.8 * tokens**0.47
    return max(1.0, (5 * critical + batch_tokens) / (5 * critical + usual_batch(tokens)))


def _moe_law(sparsity: float) -> Law:
    """Without its constant, which is the same for all."""
    x = 1 / (1 / (sparsity - 1 + 1 / (1 / 2.0732 - 1 / 290.4521)) + 1 / 290.4521)
    return Law(0, 35.91 * x**-0.2285, 35.98 * x**0.5529, 0.1889 - 0.0098 * math.log(x), 0.1775 + 0.0259 * math.log(x))


def _diminished(amount: float, useful: float, scale: float) -> float:
    return amount if amount <= useful else useful * (1 - scale * math.expm1(-(amount / useful - 1) / scale))
