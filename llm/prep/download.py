"""Files of a model on the Hugging Face Hub."""

from contextlib import nullcontext
from pathlib import Path

from llm.errors import UserError

TOKENIZER_FILES = ["config.json", "tokenizer*", "*_tokens*.json", "vocab.*", "merges.txt", "*.model"]


def download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """The folder that then holds them, which is named for its revision. Only later, larger files show progress."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with nullcontext() if revision else disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=patterns, revision=revision))
    except Exception as error:  # it raises its HTTP client's kinds too
        raise UserError(f"{name} is not a folder, and the Hugging Face Hub did not give it: {cause(error)}.") from None


def cause(error: Exception) -> str:
    """In one line. The Hub's errors open with a status code, and give their reason in the paragraph after it."""
    first, *rest = (str(error).strip() or repr(error)).split("\n\n")
    lines = rest[0].splitlines()[:2] if rest and hasattr(error, "response") else first.splitlines()[:1]
    return " ".join(lines).rstrip(".")
