"""Checks what training relies on: the batched forward passes, the held-out split and the evaluation itself."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

from demo.batched import denoise, encode_text, patchify, rope_table
from demo.checkpoint import Checkpoint, load_pipeline
from demo.evaluate import CASES, shows
from demo.painter import VARIATIONS, Painter, Window, scene_fields
from demo.prompts import PromptWriter
from demo.tokenizer import templated
from demo.world import COLOURS, PLACES, Scene

CPU = torch.device("cpu")


@torch.no_grad()
def test_batched_passes_equal_diffusers(tmp_path: Path) -> None:
    torch.manual_seed(0)
    checkpoint = Checkpoint.untrained()
    for parameter in (*checkpoint.transformer.parameters(), *checkpoint.text_encoder.parameters()):
        parameter.add_(torch.randn_like(parameter), alpha=0.05)
    checkpoint.save(tmp_path)
    pipeline = load_pipeline(tmp_path)
    prompt, latents, sigma = "a red circle, 一只猫 42", torch.randn(1, 16, 6, 10), torch.tensor([0.75])
    embeddings, _ = pipeline.encode_prompt(prompt, do_classifier_free_guidance=False)
    expected = pipeline.transformer([latents[0, :, None]], 1 - sigma, embeddings).sample[0].transpose(0, 1)

    tokens = checkpoint.tokenizer.backend_tokenizer.encode(templated(prompt)).ids
    ids = torch.tensor([tokens + [-1] * (32 - len(tokens))])
    text = encode_text(pipeline.text_encoder, ids)
    rope = rope_table(pipeline.transformer, 3, 5, 32)
    actual = denoise(pipeline.transformer, patchify(latents), sigma, text, rope).patches
    torch.testing.assert_close(actual, patchify(expected), atol=1e-4, rtol=1e-4)


def test_training_never_shows_a_held_out_figure() -> None:
    writer = PromptWriter(seed=0)
    trained = {replace(figure, size="medium") for _ in range(5000) for figure in writer.write()[1].figures}
    held_out = {case.scene.figures[0] for case in CASES}
    assert len(held_out) == 50
    assert not trained & held_out


@pytest.fixture(scope="module")
def painter() -> Painter:
    return Painter(CPU)


def _paint(painter: Painter, scene: Scene) -> Image.Image:
    variations = torch.rand(1, VARIATIONS, generator=torch.Generator().manual_seed(0))
    picture = painter.paint(torch.tensor([scene_fields(scene)]), variations, Window.whole(64, 64, CPU))[0]
    return Image.fromarray(((picture + 1) * 127.5).round().byte().permute(1, 2, 0).numpy())


def test_evaluation_accepts_only_the_named_colour_in_the_named_place(painter: Painter) -> None:
    for case in CASES:
        figure = case.scene.figures[0]
        assert shows(_paint(painter, case.scene), figure), case.prompt
        wrong = [replace(figure, place=place) for place in PLACES if place != figure.place]
        wrong += [replace(figure, colour=colour) for colour in COLOURS if colour != figure.colour]
        for figures in [(), *((other,) for other in wrong)]:
            assert not shows(_paint(painter, Scene(case.scene.setting, figures)), figure), (case.prompt, figures)
        assert not shows(Image.new("RGB", (64, 64), COLOURS[figure.colour]), figure)
