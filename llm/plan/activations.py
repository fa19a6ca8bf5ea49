"""The bytes that a block's activations take for each token, as our own model and kernels keep them."""

from llm.config.schema import RunConfig

BLOCKED_MAX_KEYS = 2048  # blocked attention keeps its probabilities for the backward pass, so it is for short contexts
QUERY_BLOCK = 128


def value_bytes(config: RunConfig) -> int:
    return 4 if config.train.precision == "fp32" else 2


def norm_bytes(config: RunConfig) -> int:
    """For each channel. Unfused, a norm keeps its input and its result in FP32."""
    return value_bytes(config) if config.train.compile else 8


def kept_bytes(config: RunConfig, on_gpu: bool, layer: int) -> float:
    """From the forward pass until the backward pass."""
    if config.train.recompute == "full":
        return value_bytes(config) * config.model.dim
    return (_results if config.train.recompute == "selective" else _saved)(config, on_gpu, layer)


def backward_bytes(config: RunConfig, on_gpu: bool, layer: int) -> float:
    """What the block's backward pass adds for a moment: gradients, and whatever it computes again."""
    model, size = config.model, value_bytes(config)
    width = model.top_k * model.expert_dim if model.is_moe(layer) else model.ffn_dim
    gradients = size * (2 * width + 2 * model.dim * config.parallel.tensor)
    if config.train.recompute == "none":
        return gradients + size * width * bool(config.train.compile)
    again = _saved(config, on_gpu, layer)
    return gradients + (again if config.train.recompute == "full" else max(0, again - _results(config, on_gpu, layer)))


def tower_bytes(config: RunConfig) -> float:
    """What the image tower keeps for a patch token. A micro-batch may hold little else."""
    if not ((vision := config.model.vision) and config.data.image_share):
        return 0
    # A block keeps its two inputs, their norms, queries, keys, values, their result, and twice the hidden layer.
    widths = {"full": 1, "selective": 11}.get(config.train.recompute, 16)
    encoder = 4 * vision.dim * (3 + vision.num_layers * widths * (not vision.frozen))
    return value_bytes(config) * (encoder + 4 * vision.adapter_dim + 12 * vision.patch_size**2)


def _saved(config: RunConfig, on_gpu: bool, layer: int) -> float:
    model, size = config.model, value_bytes(config)
    queries, keys, hidden, routed = _widths(config, layer)
    scores, blocks = _blocked(config, on_gpu)
    normed = (queries + keys) * (model.qk_norm and model.nope_every != 1)
    attention = 2 * queries + 2 * keys * blocks + scores
    if config.train.compile:  # which redoes norms and SwiGLU inside kernels that it runs anyway
        return size * (2 * model.dim * (1 + config.parallel.tensor) + normed + attention + 2 * hidden + routed)
    streams = 2 * model.dim * (norm_bytes(config) + size * config.parallel.tensor)
    return streams + 4 * normed + size * (attention + 4 * hidden + routed)


def _results(config: RunConfig, on_gpu: bool, layer: int) -> float:
    """The block's input, and the results of its matmuls, its attention and its messages."""
    model, parallel = config.model, config.parallel
    queries, keys, hidden, routed = _widths(config, layer)
    outputs = (2 * parallel.tensor + 2 * (parallel.tensor > 1)) * model.dim + routed * (1 + 2 * (parallel.expert != 1))
    outputs += (2 * queries + 2 * keys) * (parallel.context > 1)
    if config.train.compile:  # which drops those that the backward pass does not read
        outputs = model.dim + routed * (parallel.expert != 1)
    return value_bytes(config) * (
        model.dim + 2 * queries + 2 * keys + 2 * hidden + outputs + _blocked(config, on_gpu)[0]
    )


def _widths(config: RunConfig, layer: int) -> tuple[int, int, int, int]:
    """Of the queries, the keys, the hidden layers that a token meets, and its copies for routed experts."""
    model = config.model
    hidden = (model.top_k + 1) * model.expert_dim if model.is_moe(layer) else model.ffn_dim
    routed = model.top_k * model.dim * model.is_moe(layer)
    return model.num_heads * model.head_dim, model.num_kv_heads * model.head_dim, hidden, routed


def _blocked(config: RunConfig, on_gpu: bool) -> tuple[float, float]:
    """A token's attention scores that are kept, and how often its key and value are."""
    length = config.data.seq_len
    if on_gpu or config.train.precision not in ("bf16", "fp8") or length > BLOCKED_MAX_KEYS:
        return 0, 1
    seen = (length + min(QUERY_BLOCK, length)) / 2
    return config.model.num_heads * seen, seen / min(QUERY_BLOCK, length)
