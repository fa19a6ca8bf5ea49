"""Running `llm` as a user does."""

import json
import subprocess
import sys


def llm(*arguments: object) -> dict:
    """What the command prints under `--json`."""
    done = subprocess.run([sys.executable, "-m", "llm", *map(str, arguments), "--json"], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)
