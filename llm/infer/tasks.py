"""Tasks of lm-evaluation-harness: finding them, trying them out, and reading their scores."""

import logging
import os
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from difflib import get_close_matches
from functools import partial
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from llm.errors import UserError
from llm.files import user_path

TRIAL_ITEMS = 4
SEED = 1234  # the harness's own, so that few-shot examples are the same
RESAMPLES = 1000  # for a standard error that has no formula

Scores = dict[str, dict[str, float]]  # by task and metric


class Tasks:
    def __init__(self, names: Sequence[str], limit: int | None = None, shots: int | None = None) -> None:
        """Names or YAML files. A few items are scored with made-up answers, so that a mistake shows at once."""
        if not find_spec("lm_eval"):
            raise UserError("Tasks need lm-evaluation-harness. Install it with `pip install '.[eval]'`.")
        from llm.infer.harness import Trial

        self._names, self._limit = list(dict.fromkeys(names)), limit
        with self._harness("loaded"):
            self._loaded = _load(self._names)
        for name, task in self._loaded["tasks"].items():
            if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
                raise UserError(f"Task {name} runs code that the model writes, or needs images or sound. Leave it out.")
            own = task.get_config("num_fewshot")
            if shots and own == 0:
                raise UserError(f"Task {name} takes no examples. Leave it out, or --shots.")
            task.set_config(key="num_fewshot", value=(own or 0) if shots is None else shots)
        self._evaluate(Trial(), min(limit or TRIAL_ITEMS, TRIAL_ITEMS), 0)

    def score(self, backend: Any, errors: bool = False) -> Scores:
        """With `errors`, each metric has its standard error beside it."""
        results = self._evaluate(backend, self._limit, RESAMPLES if errors else 0)
        return {
            name: {key.replace(",none", ""): float(x) for key, x in own.items() if "," in key and isinstance(x, Real)}
            for name, own in results.items()
        }

    def _evaluate(self, backend: Any, limit: int | None, resamples: int) -> dict[str, dict[str, Any]]:
        from lm_eval.evaluator import evaluate

        with self._harness("scored"):
            for task in self._loaded["tasks"].values():
                task.set_fewshot_seed(SEED)
            return evaluate(backend, self._loaded, limit, bootstrap_iters=resamples, log_samples=False)["results"]

    @contextmanager
    def _harness(self, done: str) -> Iterator[None]:
        """Seeded as its own command is, and quiet. A task is the user's code and data, and may raise anything."""
        import datasets
        from lm_eval.api import task

        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would report even a local file's use
        task.tqdm = partial(task.tqdm, disable=True)
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        os.environ.setdefault("DISABLE_MULTIPROC", "1")
        random.seed(0)
        np.random.seed(SEED)
        try:
            with redirect_stdout(sys.stderr):
                yield
        except UserError:
            raise
        except Exception as error:
            raise UserError(
                f"{', '.join(self._names)} could not be {done} ({type(error).__name__}: {error}). "
                "Check the task's definition, and that its data can be reached."
            ) from None


def _load(names: list[str]) -> dict[str, Any]:
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._yaml_loader import load_yaml

    files = {name: user_path(name) for name in names if name.endswith((".yaml", ".yml"))}
    for path in files.values():
        if not path.is_file():
            raise UserError(f"The task file {path} does not exist.")
    # A group's members are the harness's tasks or those beside it. Listing the harness's takes seconds.
    beside: list[Path] = [path.parent for path in files.values() if "group" in load_yaml(path, resolve_func=False)]
    manager = TaskManager(include_path=beside, include_defaults=bool(beside) or len(files) < len(names))
    for name in names:
        if name not in files and name not in manager.all_tasks:
            near = "".join(f" Did you mean {match}?" for match in get_close_matches(name, manager.all_tasks, 1))
            raise UserError(f"There is no task {name}.{near} `lm-eval ls tasks` lists them; a file must end in .yaml.")
    specs = [str(files.get(name, name)) for name in names]
    loaded = manager.load(specs)
    if len(loaded["tasks"]) + len(loaded["groups"]) < len(specs):
        raise UserError(f"Two of {', '.join(names)} define a task of one name. Rename one.")
    return loaded
