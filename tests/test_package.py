"""The wheel, and the docs that are derived from the code."""

import os
import subprocess
import sys
import zipfile

from llm.config.load import schema_fields
from tests.support import ROOT


def test_the_wheel_runs_outside_the_checkout(shards, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"llm"}
        wheel.extractall(tmp_path / "site")

    def python(*args):
        env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run(
            [sys.executable, *args], cwd=tmp_path, env=env, check=True, capture_output=True, text=True
        )

    assert str(tmp_path) in python("-c", "from llm.config.load import PRESETS; print(PRESETS)").stdout
    python("-m", "llm", "train", "tiny", "out=run", f"data.path={shards.folder}", "train.steps=1", "train.batch_size=1")
    assert (tmp_path / "run" / "checkpoints" / "step-000001").is_dir()


def config_table():
    def default(field):
        return "required" if field.is_required() else f"`{'null' if field.default is None else field.default}`".lower()

    rows = [f"| `{key}` | {default(field)} | {field.description} |\n" for key, field in schema_fields()]
    return "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows)


def test_the_config_reference_is_current():
    assert (ROOT / "docs" / "config.md").read_text().endswith(config_table()), "run python -m tests.test_package"


if __name__ == "__main__":
    page = ROOT / "docs" / "config.md"
    page.write_text(page.read_text().partition("| Key |")[0] + config_table())
