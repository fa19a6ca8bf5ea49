"""A run's records, read for plotting."""

from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from llm.config.load import flatten, load_config
from llm.errors import UserError
from llm.train.records import CONFIG, DETAILS, METRICS, Event, History, read_lines

MAX_POINTS = 600  # of a curve; longer ones are averaged over runs of steps


@dataclass(frozen=True)
class RunRecords:
    name: str
    settings: dict[str, Any]
    series: dict[str, np.ndarray]  # for each metric, [2, points]: the steps, and the values at them
    details: list[dict[str, Any]]
    events: list[Event]

    @classmethod
    def read(cls, folder: Path, name: str) -> "RunRecords":
        if not (folder / METRICS).is_file():
            raise UserError(f"{folder} has no {METRICS}. Give the `out` folder of a training run.")
        pairs: dict[str, array[float]] = defaultdict(lambda: array("d"))
        for line in read_lines(folder / METRICS):
            for key, value in line.items():
                if isinstance(value, int | float):
                    pairs[key].extend((line["step"], value))
        if "loss" not in pairs:
            raise UserError(f"{folder} has not finished a step yet.")
        return cls(
            name,
            flatten(load_config(str(folder / CONFIG)).to_dict()) if (folder / CONFIG).exists() else {},
            {key: np.frombuffer(values).reshape(-1, 2).T for key, values in pairs.items()},
            list(read_lines(folder / DETAILS)),
            (History.read(folder) or History()).events,
        )

    def last(self, key: str) -> float | None:
        return float(self.series[key][1, -1]) if key in self.series else None

    def along(self, axis: str, steps: Any) -> np.ndarray:
        """The tokens or seconds at these steps."""
        return np.interp(steps, *self.series[axis])

    def curve(self, key: str, axis: str) -> tuple[np.ndarray, np.ndarray]:
        parts = np.array_split(self.series[key], min(MAX_POINTS, self.series[key].shape[1]), axis=1)
        steps, values = np.stack([part.mean(1) for part in parts], axis=1)
        return self.along(axis, steps), values
