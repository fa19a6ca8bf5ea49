"""The README.md of an export, which the Hugging Face Hub shows as its model card."""

import re
from pathlib import Path
from typing import Any

from llm.interop.stored import StoredModel
from llm.plan.counts import active_params, total_params

TEMPLATE = """\
---
library_name: transformers
pipeline_tag: {task}
---

# {title}

{origin}

| | |
|---|---|
{rows}

```python
{code}
```

Run that in this folder. Before you publish the model, state its licence and its training text here.
"""
TEXT_CODE = """\
from transformers import pipeline

print(pipeline("text-generation", model=".")("Once upon a time", max_new_tokens=50)[0]["generated_text"])"""
IMAGE_CODE = """\
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

processor, model = AutoProcessor.from_pretrained("."), AutoModelForImageTextToText.from_pretrained(".")
inputs = processor(images=[Image.open("picture.png")], text="<|image|>", return_tensors="pt").to(model.dtype)
print(processor.decode(model.generate(**inputs, max_new_tokens=50)[0], skip_special_tokens=True))"""


def model_card(stored: StoredModel, fields: dict[str, Any]) -> str:
    """`fields` are those of the export's config.json."""
    model = stored.config
    facts = {
        "Parameters": f"{total_params(model):,}",
        "Active for each token": model.num_experts and f"{active_params(model):,}",
        "Experts": model.num_experts and f"{model.top_k} of {model.num_experts}, and a shared one",
        "Layers": model.num_layers,
        "Width": f"{model.dim:,}",
        "Vocabulary": f"{model.vocab_size:,}",
        "Context length": f"{stored.context_length:,}",
        "Weights": fields["dtype"],
    }
    origin = f"Converted with llm-pretrain from {_label(stored.name)}, whose licence applies."
    if checkpoint := stored.checkpoint:
        config, at = checkpoint.config, checkpoint.manifest.position
        start = f"{_label(config.init_from)}, whose licence applies" if config.init_from else "random weights"
        origin = f"A model that continues text, trained with llm-pretrain from {start}."
        facts["Training"] = f"{at.step * config.tokens_per_step:,} tokens in {at.step:,} steps of {config.optim.name}"
        facts["Schedule"] = "finished" if at.finished else "not finished"
        facts["Validation loss"] = at.val_loss and f"{at.val_loss:.4f} nats a token"
    rows = "\n".join(f"| {name} | {value} |" for name, value in facts.items() if value)
    task, code = ("image-text-to-text", IMAGE_CODE) if model.vision else ("text-generation", TEXT_CODE)
    return TEMPLATE.format(title=fields["architectures"][0], origin=origin, rows=rows, task=task, code=code)


def _label(name: str) -> str:
    """As plain text, and without the folders that lead to it."""
    return "`" + re.sub(r"[^\w./-]", "_", "/".join(Path(name).parts[-2:])) + "`"
