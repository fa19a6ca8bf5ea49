"""Our model as a back end of lm-evaluation-harness: its requests become batches, which `Compute` answers."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs

from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.infer.jobs import Compute, Prompts, complete
from llm.infer.likelihood import by_length, rows_of, score_rows
from llm.infer.sampling import Sampling

log = logging.getLogger(__name__)

CACHED_PER_COMPUTED = 8  # a step of generation computes one token of a row, so a batch can hold more


class Backend(TemplateLM):
    """Text is encoded, cut and scored as the harness's transformers back end does it."""

    def __init__(self, tokenizer: Tokenizer, context_length: int, batch_tokens: int, compute: Compute) -> None:
        super().__init__()
        self._tokenizer, self._context_length = tokenizer, context_length
        self._batch_tokens, self._compute = batch_tokens, compute

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self._tokenizer.eos_id if self._tokenizer.bos_id is None else self._tokenizer.bos_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        return self._tokenizer.backend.encode(string, add_special_tokens=add_special_tokens is not False).ids

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        texts = [(None, list[int](), self.tok_encode(request.args[0])) for request in requests]
        return [log_prob for log_prob, _ in self._loglikelihood_tokens(texts)]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = True
    ) -> list[tuple[float, bool]]:
        pairs = ((context or [self.prefix_token_id], continuation) for _, context, continuation in requests)
        batches = by_length(rows_of(pairs, self._context_length), len, self._batch_tokens)
        answers = [(0.0, True)] * len(requests)
        for batch in self._compute(score_rows, batches):
            for request, log_prob, greedy in batch:
                answers[request] = (answers[request][0] + log_prob, answers[request][1] and greedy)
        return answers

    def generate_until(self, requests: list[Instance]) -> list[str]:
        alike, batches = defaultdict(list), list[Prompts]()
        for number, request in enumerate(requests):
            alike[repr(request.args[1])].append(number)
        for numbers in alike.values():
            settings = _settings(requests[numbers[0]].args[1])
            if (most := settings["max_tokens"]) >= self._context_length:
                settings["max_tokens"] = most = self._context_length // 2
                log.warning("A task allows answers as long as the whole context, so they end after %d tokens.", most)
            encoded = ((n, self.tok_encode(requests[n].args[0]) or [self.prefix_token_id]) for n in numbers)
            prompts = {n: ids[most - self._context_length :] for n, ids in encoded}
            lengths = {n: len(ids) + most for n, ids in prompts.items()}
            for batch in by_length(prompts, lengths.__getitem__, CACHED_PER_COMPUTED * self._batch_tokens):
                batches.append(Prompts({n: prompts[n] for n in batch}, settings | {"seed": len(batches)}))
        answers = {n: text for batch in self._compute(complete, batches) for n, text in batch.items()}
        return [answers[number] for number in range(len(requests))]


class Trial(LM):
    """Answers without a model, and refuses what `Backend` would."""

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        return [(-1.0, False)] * len(requests)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        return [-1.0] * len(requests)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        for request in requests:
            Sampling(**_settings(request.args[1]))
        return ["a"] * len(requests)


def _settings(generation_kwargs: dict[str, Any]) -> dict[str, Any]:
    given = dict(normalize_gen_kwargs(generation_kwargs))
    names = {"max_gen_toks": "max_tokens", "num_beams": "beams"} | {k: k for k in ("temperature", "top_k", "top_p")}
    stop = [text for text in given.pop("until") if text]
    if unknown := sorted(given.keys() - names.keys() - {"do_sample"}):
        raise UserError(f"A task's generation_kwargs have {', '.join(unknown)}, which is not supported. Remove it.")
    return {"stop": stop, "temperature": 0.0} | {ours: given[key] for key, ours in names.items() if key in given}
