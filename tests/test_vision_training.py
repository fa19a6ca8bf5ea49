import pytest
import torch
from torch.testing import assert_close

import llm
from llm.data import images
from llm.data.batches import Loader
from llm.data.mixture import Mixture
from llm.engine import build_engine
from llm.errors import UserError
from llm.interop.hf import export_hf
from llm.interop.stored import open_model
from llm.model.vision import normalize
from llm.plan.counts import vision_flops_per_tile
from llm.plan.forecast import Plan
from llm.plan.hardware import GPUS
from llm.plan.recipe import Setting, resolve
from llm.prep.shard import write_shards
from llm.prep.sources import Corpus
from llm.train.init_from import load_run
from llm.train.loop import train
from llm.train.setup import local_setting
from tests.support import (
    CPU,
    VISION,
    checksums,
    engine_for,
    given,
    gradients,
    on_ranks,
    parallel,
    picture,
    relative_error,
    resolved,
    whole,
    write_captions,
)
from tests.test_import import edit_config

MODEL = VISION | {"model.num_layers": 2, "model.num_experts": 4, "train.batch_size": 2, "train.micro_batch_size": 1}
FROZEN = {"model.vision.frozen": True, "train.recompute": "full"}
CASES = [
    *((layout, {}) for layout in ("", "replicate=2", "expert=2", "engine=zero1", "engine=zero2", "engine=zero3")),
    *((layout, FROZEN) for layout in ("offload=1", "engine=zero3")),
]


@pytest.fixture(scope="module")
def mixed(shards, tokenizer, tmp_path_factory):
    """Every other sequence has images, so that the second of two ranks never has one."""
    folder = tmp_path_factory.mktemp("pictures")
    corpus = Corpus.find([write_captions(folder, [f"Picture {number}." for number in range(30)])])
    sources = [{"path": str(own.folder)} for own in (write_shards(corpus, tokenizer, folder / "shards", 0.2), shards)]
    return MODEL | {"data.path": None, "data.sources": sources}


def first_steps(world, changes):
    engine = engine_for(changes, world)
    loader = Loader(engine.config, Mixture(engine.config.data, engine.config.model.vision), world.rank, world.size)
    assert bool(len(loader.train_step(1)[0].tiles_N3SS)) == world.is_main
    start = whole(engine.weights.pieces(), world)
    results = [engine.train_step(loader.train_step(step), 0.003)[:2] for step in (1, 2, 3)]
    return (
        start,
        torch.tensor([*results, (engine.eval_step(loader.train_step(4)), 0)]),
        whole(engine.weights.pieces(), world),
    )


def all_cases(world, settings):
    return [first_steps(world, settings | more | parallel(layout)) for layout, more in CASES]


def test_two_ranks_match_one_process_when_one_has_no_image(mixed):
    expected = {bool(more): first_steps(CPU, mixed | more) for more in ({}, FROZEN)}
    for (layout, more), (start, curve, end) in zip(CASES, on_ranks(2, all_cases, mixed)[0], strict=True):
        assert_close((start, curve), expected[bool(more)][:2], rtol=1e-4, atol=0, msg=layout)
        for name, moved in ((name, expected[bool(more)][2][name] - start[name]) for name in start):
            assert moved.any() != (bool(more) and name.startswith("vision.encoder.")), name
            # A key's bias barely changes what the softmax gives, so Adam follows the rounding errors of its gradient.
            assert "key.bias" in name or relative_error(end[name] - start[name], moved) < 5e-3, (layout, name)


def test_the_pictures_reach_the_loss(mixed):
    engine = engine_for(mixed)
    batch, _ = Loader(engine.config, Mixture(engine.config.data, engine.config.model.vision)).train_step(1)
    grads = gradients(engine, [batch])
    assert all(grad.any() for name, grad in grads.items() if name.startswith("vision."))
    assert not grads["embedding.weight"][batch.tokens_BT.flat[batch.patch_places[0]]].any()
    assert gradients(engine, [batch._replace(tiles_N3SS=255 - batch.tiles_N3SS)])["loss"] != grads["loss"]


def test_a_run_with_images_resumes_exactly(mixed, tmp_path):
    for name, stop in (("whole", None), ("parted", 2), ("parted", None)):
        last = train(given(mixed | {"out": str(tmp_path / name), "train.steps": 4, "train.stop_at_step": stop}), CPU)
    assert checksums(tmp_path / "whole") == checksums(tmp_path / "parted") and last["val_loss/shards"] > 0


def without_images(world, settings):
    ends = []
    for layout in ("", "engine=zero2", "engine=zero3"):
        config = resolve(
            given(settings | parallel(layout)), local_setting(world, data := Mixture(given(settings).data))
        )
        engine, loader = build_engine(config, world), Loader(config, data, world.rank, world.size)
        start = whole(engine.weights.pieces(), world)
        assert all(engine.train_step(loader.train_step(step), 0.01).applied for step in (1, 2))
        ends.append({name: (end - start[name]).any() for name, end in whole(engine.weights.pieces(), world).items()})
    return ends


def test_a_run_on_text_leaves_the_tower_alone(shards):
    for moved in on_ranks(2, without_images, MODEL | {"data.path": str(shards.folder)})[0]:
        assert all(moved[name] != name.startswith("vision.") for name in moved)


def test_the_planner_counts_the_tower():
    text, both = (Plan(resolved(MODEL | more), Setting(GPUS["h100"], 1, 301)) for more in ({"model.vision": None}, {}))
    assert both.flops - text.flops == pytest.approx(
        both.tokens * vision_flops_per_tile(both.config.model) / 16, abs=1e3
    )
    assert both.memory.total > text.memory.total


@pytest.mark.parametrize("axis", ["tensor", "context", "pipeline"])
def test_other_axes_are_refused(axis):
    with pytest.raises(UserError, match=rf"model\.vision cannot take parallel\.{axis}=2"):
        resolved(MODEL | parallel(f"{axis}=2"), 2)


def test_an_export_gives_our_logits_and_opens_again(mixed, tmp_path):
    from transformers import Llama4ForConditionalGeneration

    train(config := given(mixed | {"out": str(tmp_path / "run"), "optim.lr": 0.05}), CPU)
    export_hf(stored := open_model(tmp_path / "run"), tmp_path / "hf", torch.float32)
    theirs, report = Llama4ForConditionalGeneration.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(report.values()) and open_model(tmp_path / "hf").config.vision == stored.config.vision
    loader = Loader(resolved(mixed), Mixture(config.data, config.model.vision))
    batch = next(b for step in range(1, 50) for b in loader.train_step(step) if len(b.tiles_N3SS) >= 3)
    tokens, _, _, tiles, places = (None if array is None else torch.from_numpy(array) for array in batch)
    with torch.no_grad():
        expected = theirs(input_ids=tokens, pixel_values=normalize(tiles).float()).logits
        for model in (llm.load(tmp_path / name, "fp32", "cpu").model for name in ("run", "hf")):
            logits = model.unembed(model.hidden(tokens, x_BTD=model.embed(tokens, tiles, places))[0])
            assert_close(logits, expected, rtol=0, atol=1e-4)
    (path := tmp_path / "a.png").write_bytes(picture(2))
    lm, image = llm.load(tmp_path / "run", "fp32", "cpu"), images.open_image(picture(2), "")
    ids = (
        lm.encode("The") + images.image_ids((1, 2), stored.config.vision, lm.tokenizer) + lm.tokenizer.encode(" river")
    )
    pixels = normalize(torch.from_numpy(images.tiles(image, stored.config.vision))).float()
    expected = theirs.generate(torch.tensor([ids]), pixel_values=pixels, max_new_tokens=6, do_sample=False)[
        0, len(ids) :
    ]
    options = {"temperature": 0, "max_tokens": 6}
    assert lm.generate(["", "The<image> river"], images=[[], [path]], **options)[1] == lm.tokenizer.decode(
        expected.tolist()
    )
    for paths, message in ((path, "list of paths"), (["none.png"], "none.png cannot be read"), ([path] * 2, "2 image")):
        with pytest.raises(UserError, match=message):
            lm.generate("<image>", images=paths)
    (tmp_path / "next.yaml").write_text(f"out: {tmp_path / 'next'}\ninit_from: {tmp_path / 'hf'}\ndata: {{path: x}}")
    vision = load_run(
        str(tmp_path / "next.yaml"), ["model.vision.frozen=true", "model.vision.max_tiles=1"]
    ).model.vision
    assert (vision.frozen, vision.max_tiles) == (True, 1)
    with pytest.raises(UserError, match=r"has model\.vision\.dim=24, not 48\. "):
        load_run(str(tmp_path / "next.yaml"), ["model.vision.dim=48"])
    edit_config(tmp_path / "hf", {"image_token_index": 7})
    with pytest.raises(UserError, match="image_token_index 7"):
        llm.load(tmp_path / "hf")
