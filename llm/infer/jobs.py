"""The batches of a task as jobs, which this process answers or a run shares among its ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from rich.console import Console
from rich.progress import track

from llm.infer.language_model import LanguageModel
from llm.infer.sampling import Sampling

T = TypeVar("T")
Job = Callable[[LanguageModel, Any], Any]  # answers one batch
Compute = Callable[[Job, Sequence[Any]], list[Any]]  # has each batch answered, here or on other ranks


class Prompts(NamedTuple):
    ids: dict[int, list[int]]  # by request
    settings: dict[str, Any]


def complete(lm: LanguageModel, prompts: Prompts) -> dict[int, str]:
    requests, texts = list(prompts.ids), dict.fromkeys(prompts.ids, "")
    for token in lm.continue_ids(list(prompts.ids.values()), [True] * len(requests), Sampling(**prompts.settings), {}):
        texts[requests[token.prompt]] += token.text
    return texts


def compute_here(lm: LanguageModel, job: Job, batches: Sequence[Any]) -> list[Any]:
    return [job(lm, batch) for batch in shown(batches, "tasks", len(batches))]


def shown(batches: Iterable[T], name: str, total: int) -> Iterator[T]:
    console = Console(stderr=True)
    yield from track(batches, name, total, console=console, transient=True, disable=not console.is_terminal)
