"""A fitted law on disk, and a table of runs to fit one to."""

import csv
import math
from dataclasses import asdict
from pathlib import Path

from pydantic import BaseModel

from llm.config.schema import SUFFIXES
from llm.errors import UserError
from llm.files import parse_manifest, write_json
from llm.plan.laws import Law

COLUMNS = ("params", "tokens", "loss")
Point = tuple[float, float, float]


class LawFile(BaseModel):
    format: str = "llm-law"
    version: int = 1
    law: Law


def write_law(law: Law, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, {"format": "llm-law", "version": 1, "law": asdict(law)})


def read_law(path: Path) -> Law:
    law = parse_manifest(path.read_bytes(), str(path), LawFile).law
    if not all(0 < value < 1e30 for value in (law.A, law.B)) or not all(0.01 < x < 3 for x in (law.alpha, law.beta)):
        raise UserError(
            f"{path} does not hold a law by which loss falls with size and tokens. Write one with `llm fit`."
        )
    return law


def read_table(path: Path) -> list[Point]:
    try:
        text = path.read_text("utf-8-sig")
        rows = list(csv.reader(text.splitlines(), delimiter=max(",;\t", key=text.lstrip().partition("\n")[0].count)))
    except (UnicodeDecodeError, csv.Error):
        raise UserError(f"{path} is not a CSV file in UTF-8. Save it as one.") from None
    numbered = [(number, [cell.strip() for cell in row]) for number, row in enumerate(rows, 1) if "".join(row).strip()]
    header = [cell.lower() for cell in numbered[0][1]] if numbered else []
    if any(header.count(name) != 1 for name in COLUMNS):
        raise UserError(f"{path} must begin with the columns {','.join(COLUMNS)}, each once.")
    points = []
    for number, row in numbered[1:]:
        if len(row) < len(header) or any(row[len(header) :]):
            raise UserError(f"{path}, line {number} has {len(row)} values for {len(header)} columns.")
        params, tokens, loss = (_number(row[header.index(name)], name, f"{path}, line {number}") for name in COLUMNS)
        points.append((params, tokens, loss))
    return points


def _number(text: str, name: str, where: str) -> float:
    scale = SUFFIXES.get(text[-1:].upper(), 1)
    try:
        number = float(text[:-1] if scale > 1 else text) * scale
    except ValueError:
        number = math.nan
    if not (0 < number < 1000 if name == "loss" else 1000 <= number < 1e30):
        example = "2.95" if name == "loss" else "125000000, 1.25e8 or 125M"
        raise UserError(f"{where}: {name} is `{text}`. Write a number such as {example}.")
    return number
