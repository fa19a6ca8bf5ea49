"""How a model's prompts are opened, here and in every export alike. Needs no torch."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path

from tokenizers.processors import TemplateProcessing

from llm.data.tokenizer import Tokenizer

# Where transformers keeps a folder's default chat template, and those of other names.
CHAT_TEMPLATE, NAMED_TEMPLATES, DEFAULT = "chat_template.jinja", "additional_chat_templates", "default"


def as_in_shards(tokenizer: Tokenizer) -> Tokenizer:
    """One that opens a text as training did, whatever its makers put around it."""
    if tokenizer.backend.encode("").ids == tokenizer.opening:
        return tokenizer
    tokenizer = deepcopy(tokenizer)
    bos = [{"id": "bos", "ids": [i], "tokens": [tokenizer.backend.id_to_token(i)]} for i in tokenizer.opening]
    lead = "bos " * len(bos)
    tokenizer.backend.post_processor = TemplateProcessing(f"{lead}$A", f"{lead}$A {lead}$B", bos)
    return tokenizer


def prompt_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """With whatever the tokenizer puts before a text, but not the EOS that some put after it. Never empty."""
    ids = tokenizer.backend.encode(text).ids if text else []
    return (ids[:-1] if ids[-1:] == [tokenizer.eos_id] else ids) or tokenizer.encode_prompt("")


def save_tokenizer(tokenizer: Tokenizer, chat_templates: Mapping[str, str], folder: Path) -> None:
    tokenizer.save(folder)
    for name, template in chat_templates.items():
        path = folder / CHAT_TEMPLATE if name == DEFAULT else folder / NAMED_TEMPLATES / f"{Path(name).name}.jinja"
        path.parent.mkdir(exist_ok=True)
        path.write_text(template, encoding="utf-8")
