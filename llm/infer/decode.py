"""The decoding loops. Each yields `(prompt's index, its next token)`, and never the token that ends a text."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from llm.errors import UserError
from llm.infer.sampling import Sampling
from llm.infer.session import Session


@dataclass(frozen=True)
class Decoding:
    session: Session  # with a row for each beam of each prompt
    sampling: Sampling
    vocab_size: int  # the head may have further rows, which stand for no text
    stop_ids: Collection[int]
    embeddings: Mapping[int, Tensor]  # of the prompts that have images

    @torch.inference_mode()
    def sample(self, prompts: Sequence[list[int]], live: set[int]) -> Iterator[tuple[int, int]]:
        """Goes on with the prompts in `live`, from which the caller may take any."""
        logits_BV, generator = self._prefill(prompts), self.sampling.generator(self.session.device)
        for length in range(1, self.sampling.max_tokens + 1):
            ids = self.sampling.choose(logits_BV[:, : self.vocab_size], generator).tolist()
            live -= {row for row in live if ids[row] in self.stop_ids}
            yield from ((row, ids[row]) for row in sorted(live))
            if not live or length == self.sampling.max_tokens:
                return
            logits_BV = self.session.step(ids)

    @torch.inference_mode()
    def search(self, prompts: Sequence[list[int]], stops: Callable[[list[int]], bool]) -> Iterator[tuple[int, int]]:
        """Beam search by transformers' default rules: a finished text scores its mean log-probability per token."""
        width, rows = self.sampling.beams, range(len(prompts) * self.sampling.beams)
        logits_BV = self._prefill(prompts).repeat_interleave(width, dim=0)
        self.session.reorder([row - row % width for row in rows])
        searches = [_Beams(width, [(0.0, [])], []) for _ in prompts]
        for length in range(1, self.sampling.max_tokens + 1):
            sources, ids = list(rows), [0] * len(rows)
            log_probs = logits_BV.float().log_softmax(-1)[:, : self.vocab_size].split(width)
            for first, beams, log_probs_WV in zip(rows[::width], searches, log_probs, strict=True):
                kept = beams.advance(log_probs_WV, self.stop_ids, stops, length == self.sampling.max_tokens)
                for row, (source, (_, text)) in enumerate(zip(kept, beams.running, strict=True), first):
                    sources[row], ids[row] = first + source, text[-1]
            if not any(beams.running for beams in searches):
                break
            self.session.reorder(sources)
            logits_BV = self.session.step(ids)
        for row, beams in enumerate(searches):
            yield from ((row, index) for index in beams.finished[0][1] if index not in self.stop_ids)

    def _prefill(self, prompts: Sequence[list[int]]) -> Tensor:
        beams = self.sampling.beams
        logits_BV = torch.stack(
            [
                self.session.feed(row * beams, torch.tensor(ids), self.embeddings.get(row))
                for row, ids in enumerate(prompts)
            ]
        )
        if logits_BV.isnan().any():
            raise UserError(
                "The model's output is not a number, so its weights have diverged. Use an earlier checkpoint."
            )
        return logits_BV


@dataclass
class _Beams:
    """One prompt's texts under their scores, best first."""

    width: int
    running: list[tuple[float, list[int]]]
    finished: list[tuple[float, list[int]]]

    def advance(
        self, log_probs_WV: Tensor, stop_ids: Collection[int], stops: Callable[[list[int]], bool], last: bool
    ) -> list[int]:
        """Lengthen the running texts by a token, and return the one from which each came."""
        if not (before := self.running):
            return []
        totals = log_probs_WV[: len(before)] + log_probs_WV.new_tensor([score for score, _ in before])[:, None]
        best, places = totals.flatten().topk(min((1 + max(1, len(stop_ids))) * self.width, totals.numel()))
        self.running, sources = [], list[int]()
        for rank, (score, place) in enumerate(zip(best.tolist(), places.tolist(), strict=True)):
            source, index = divmod(place, totals.shape[1])
            text = [*before[source][1], index]
            if last or index in stop_ids or stops(text):
                if rank < self.width:
                    self.finished.append((score / len(text), text))
            elif len(sources) < self.width:
                self.running.append((score, text))
                sources.append(source)
        self.finished = sorted(self.finished, reverse=True)[: self.width]
        if sources and len(self.finished) == self.width and self.running[0][0] / len(text) <= self.finished[-1][0]:
            self.running, sources = [], []
        return sources
