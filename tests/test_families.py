"""Every family with every feature. A new family gets all these tests by adding a row to `TABLE`.

With OMNI_TEST_DEVICE=cuda the ranks share one GPU and talk over NCCL, and the bf16 rule applies. The tests of step
caches, and of what 8-bit attention changes, stay on the CPU.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product

import numpy as np
import pytest

from tests import caching, single_files
from tests.adapted import Adapted, joined, load_adapters, mixture, pixels, using
from tests.batching import generate_both_ways, generate_in_one_batch, generate_together
from tests.edits import EDITED_INPAINTING, GUIDED, PLAIN, SQUARE, STARTS, STRIP, TALL, UPRIGHT, WIDE, referring_to
from tests.process import DEVICE, DEVICE_FLAGS, get
from tests.reference import step_caches
from tests.reference.checkpoint import Recipe
from tests.reference.client import Request
from tests.reference.launcher import ROOT, Launcher
from tests.reference.matching import relative_error
from tests.reference.photos import photo
from tests.reference.pipeline import Reference
from tests.reference.published import MODELS
from tests.reference.stages import probe
from tests.rounding import assert_near_one_rank
from tests.test_streaming import least_cap

ONE_RANK, SEQUENCE, TENSOR, BRANCHES = LAYOUTS = ("", "--usp 2 --ring 2", "-tp 2", "--cfg-parallel-size 2")
CHUNKED = "--usp 2 --chunk-tokens 2"
COMMON_TEXT = "--usp 4"
"""Ulysses by itself, where all the ranks hold a short text. Four can share tiny Qwen-Image's 640 hidden features."""
ATTENTION_IN_8_BITS = "--quantize-attention"


@dataclass(frozen=True)
class Row:
    """A pipeline, the tiny `model` that stands for it, and the flags under which each feature is tested.

    The model must be able to use classifier-free guidance. The defaults try each feature once, on several ranks.
    """

    title: str
    model: str
    thresholds: tuple[float, float]
    """Random weights change far more from step to step than trained ones, so each has its own for the step caches. For
    Cache-DiT, one that lies between the two branches' changes at some step. Then TeaCache's, for a drift of d."""
    cached_model: str | None = None
    """The model that they are for, if it is another."""
    references: tuple[bytes, ...] = ()
    """Pictures that it takes in one request, if it edits by instruction. Otherwise it has img2img."""
    inpaints: bool = True
    relatives: dict[str, Sequence[Request]] = field(default_factory=dict)
    """Its other models, with requests of every kind that each takes. They are tested on every layout."""
    adapted: Sequence[str] = (f"{CHUNKED} -tp 2",)
    adapted_in_8_bits: Sequence[str] = ("-q fp8",)
    in_8_bits: Sequence[tuple[str, str]] = (("fp8", "--usp 2 -tp 2"), ("int8", TENSOR))
    attending_in_8_bits: Sequence[str] = ("--ring 2",)
    streamed: Sequence[str] = (TENSOR,)
    cached: Sequence[str] = (CHUNKED,)
    packed: Sequence[tuple[single_files.Form, str]] = ((single_files.mixed_gguf, TENSOR),)

    @property
    def recipe(self) -> Recipe:
        """Which checkpoint its tests use."""
        return Recipe(self.model, tiny=True)

    @property
    def cached_recipe(self) -> Recipe:
        """Which checkpoint its tests of step caches use."""
        return Recipe(self.cached_model or self.model, tiny=True)

    def fit(self, *requests: Request) -> tuple[Request, ...]:
        """Return text-to-image requests as they are, or with a reference for an editing model."""
        return tuple(replace(request, images=(SQUARE,) if self.references else ()) for request in requests)

    def requests(self) -> tuple[Request, ...]:
        """Return a request of every kind that the model takes."""
        if not self.references:
            return STARTS
        return *referring_to(*self.references), *[EDITED_INPAINTING] * self.inpaints

    def cached_requests(self) -> list[Request]:
        """Return requests with each kind of step cache."""
        return caching.cached_requests(self.thresholds, (photo(96, 64),) if self.references else ())


FP8_LAYOUTS = tuple(product(["fp8"], [SEQUENCE, TENSOR, "--usp 3", BRANCHES, CHUNKED]))
ATTENTION_LAYOUTS = ("--usp 2", "--ring 2", SEQUENCE, TENSOR)
Z_IMAGE, QWEN_IMAGE, QWEN_IMAGE_EDIT, *_ = TABLE = [
    Row(
        "Z-Image",
        "z-image-turbo",
        thresholds=(0.93, 1.0),
        cached_model="z-image",  # Turbo's changes all exceed 1, from which on Cache-DiT does not compare them
        adapted=(*LAYOUTS[1:], CHUNKED),
        adapted_in_8_bits=("-q fp8", "-q int8 -tp 2"),
        in_8_bits=(*FP8_LAYOUTS, ("int8", TENSOR)),
        attending_in_8_bits=ATTENTION_LAYOUTS,
        streamed=(ONE_RANK, "-q fp8 --ring 2", TENSOR),
        cached=(SEQUENCE,),
        packed=((single_files.convrot, TENSOR),),
    ),
    Row(
        "Qwen-Image",
        "qwen-image",
        thresholds=(0.905, 0.65),
        adapted=(*LAYOUTS[1:], CHUNKED, COMMON_TEXT),
        adapted_in_8_bits=("-q fp8 -tp 2", "-q int8", f"-q fp8 {CHUNKED}", f"-q fp8 --quantize-text {COMMON_TEXT}"),
        in_8_bits=(
            *FP8_LAYOUTS,
            *product(["int8 --quantize-text"], ["--usp 3 --chunk-tokens 2", TENSOR, COMMON_TEXT]),
            ("fp8 --quantize-text", COMMON_TEXT),
        ),
        attending_in_8_bits=ATTENTION_LAYOUTS,
        streamed=("--usp 2", CHUNKED, "-q int8 --quantize-text", "-q fp8 --cfg-parallel-size 2"),
        cached=("-tp 2 --cfg-parallel-size 2", COMMON_TEXT),
        packed=((single_files.mixed_gguf, ONE_RANK), (single_files.mixed_gguf, COMMON_TEXT)),
    ),
    Row(
        "Qwen-Image-Edit",
        "qwen-image-edit-2511",
        thresholds=(0.3046, 0.12),
        references=(TALL, STRIP, WIDE),
        inpaints=False,
        relatives={"qwen-image-edit": referring_to(TALL), "qwen-image-edit-2509": referring_to(TALL, STRIP, WIDE)},
        streamed=(TENSOR, "--usp 2"),
        cached=(SEQUENCE,),
    ),
    Row("FLUX.1", "flux1-dev", thresholds=(0.519, 0.45), relatives={"flux1-schnell": STARTS}),
    Row("FLUX.1 Kontext", "flux1-kontext", thresholds=(0.65, 0.45), references=(TALL,)),
    Row(
        "FLUX.2 klein",
        "flux2-klein-base-4b",
        thresholds=(0.77, 0.45),
        references=(UPRIGHT, SQUARE, WIDE),
        relatives={"flux2-klein-4b": (*referring_to(UPRIGHT, WIDE), PLAIN, EDITED_INPAINTING)},
    ),
]
FEATURES = {
    "Layouts": lambda _: True,
    "Adapters": lambda row: row.adapted and row.adapted_in_8_bits,
    "FP8 and INT8": lambda row: {method.split()[0] for method, _ in row.in_8_bits} == {"fp8", "int8"},
    "8-bit attention": lambda row: row.attending_in_8_bits,
    "Single files": lambda row: row.packed,
    "Streaming": lambda row: row.streamed,
    "Step caches": lambda row: row.cached,
    "img2img": lambda row: not row.references,
    "Inpainting": lambda row: row.inpaints,
    "References": lambda row: row.references,
}
"""The columns of the README's table, and whether a row's tests cover each."""


def for_each_row(names="", cases_of=lambda _: [()]):
    """Run a test for each row, and for each of that row's cases. A case has a value for each of `names`."""
    cases = [(row, case if isinstance(case, tuple) else (case,)) for row in TABLE for case in cases_of(row)]

    def label(row, case):
        return " ".join([row.model, *(getattr(value, "__name__", value) for value in case)]).strip()

    parameters = [pytest.param(row, *case, id=label(row, case)) for row, case in cases]
    return pytest.mark.parametrize(("row", *names.split()), parameters)


def test_the_readme_has_the_same_table():
    [table] = re.findall(r"(?m)^\| Family \|.*\n(?:\|.*\n)+", (ROOT / "README.md").read_text())
    unlinked = re.sub(r"\[(.+?)\]\(.+?\)", r"\1", table)
    heading, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in unlinked.splitlines())
    assert heading == ["Family", *FEATURES]
    assert rows == [[row.title, *("yes" if has(row) else "no" for has in FEATURES.values())] for row in TABLE]


def test_every_pipeline_that_the_reference_knows_is_in_the_table():
    def pipelines(models):
        return {MODELS[model].configs()["model_index"]["_class_name"] for model in models}

    assert pipelines(model for row in TABLE for model in (row.model, *row.relatives)) == pipelines(MODELS)


@for_each_row("model layout", lambda row: product([row.model, *row.relatives], LAYOUTS))
def test_every_kind_of_request_matches_diffusers_on_a_layout(adapted_for, row, model, layout):
    """The requests include img2img or references, and inpainting. The first is drawn alone, and then all together."""
    judge = adapted_for(model)
    requests = row.relatives.get(model) or row.requests()
    with Launcher(judge.checkpoint, DEVICE, DEVICE_FLAGS).serve(*layout.split()) as server:
        replies = [server.generate(requests[0]), *generate_in_one_batch(server, requests)]
        images = get(server.port, "/v1/status").json()["model"]["images"]
    assert (images["use"], images["takes_mask"]) == ("references" if row.references else "start", row.inpaints)
    judge.assert_drawn([requests[0], *requests], replies)


@for_each_row()
def test_the_adaptive_layout_matches_diffusers_spread_and_solo(adapted_for, row):
    judge, [request] = adapted_for(row.model), row.fit(GUIDED)
    with Launcher(judge.checkpoint, DEVICE, DEVICE_FLAGS).serve(*CHUNKED.split(), "--adaptive") as server:
        judge.assert_drawn(*generate_both_ways(server, request, ranks=2))


@for_each_row("layout", lambda row: row.adapted)
def test_a_layout_applies_every_kind_of_adapter(adapted_for, row, layout):
    adapted = adapted_for(row.model)
    mixed, deltas = row.fit(*mixture(adapted)), adapted.adapter("deltas")
    guided, plain = mixed[:2]
    # Deltas for norms and biases need passes of their own, and must not reach the requests that wait beside them.
    apart = (using(deltas, request=guided), plain, using(deltas, request=plain, scale=-0.5), guided)
    with adapted.serve(*layout.split()) as server:
        load_adapters(server, mixed + apart)
        adapted.assert_drawn(mixed, generate_in_one_batch(server, mixed))
        adapted.assert_drawn(apart, generate_together(server, apart)[0])


@for_each_row("flags", lambda row: row.adapted_in_8_bits)
def test_adapters_add_no_error_to_8_bit_layers(adapted_for, row, flags):
    """The error with adapters is that of quantisation alone, which is far less than what they change."""
    adapted = adapted_for(row.model)
    requests = [request for request in row.fit(*mixture(adapted)) if request.lora]
    plain = [replace(request, lora=()) for request in requests]
    with adapted.serve(*flags.split()) as server:
        load_adapters(server, requests)
        ours, ours_plain = (joined([*map(pixels, generate_in_one_batch(server, batch))]) for batch in (requests, plain))
    exact, exact_plain = (joined([*map(adapted.exact, batch)]) for batch in (requests, plain))
    rounding = relative_error(ours_plain, exact_plain)
    assert 0.5 < relative_error(ours, exact) / rounding < 1.5
    assert relative_error(exact_plain, exact) > 3 * rounding


@for_each_row("form layout", lambda row: row.packed)
def test_a_quantised_single_file_matches_diffusers_with_adapters(adapted_for, row, form, layout, tmp_path):
    packed = Adapted(adapted_for(row.model).checkpoint, tmp_path)
    file = packed.replace_dit(tmp_path / "dit", form)
    requests = row.fit(*(using(packed.adapter(name)) for name in ("comfyui", "lokr-fused", "deltas")))
    with packed.serve("--transformer", str(file), *layout.split()) as server:
        packed.assert_drawn(requests, [*map(server.generate, requests)])


ROUNDED = replace(GUIDED, width=48, height=80)
ONE_TOKEN = replace(ROUNDED, width=16, height=16, seed=1)  # fewer than the ranks
WORDY = replace(ONE_TOKEN, prompt="a red kettle " * 150, steps=1)  # too long a text to be common
ONE_STEP = [
    replace(ROUNDED, prompt=prompt, height=16, steps=1, seed=seed)
    for seed, prompt in enumerate(["a kettle", "red", "soft light", "a table", "morning"])
]


@for_each_row("method layout", lambda row: row.in_8_bits)
def test_8_bit_layers_stay_near_one_rank(pixels_for, row, method, layout):
    requests, flags = row.fit(ROUNDED, ONE_TOKEN, *ONE_STEP), ["--quantization", *method.split()]
    pictures = partial(pixels_for, row.recipe, requests)
    plain, alone, spread = pictures(), pictures(*flags), pictures(*flags, *layout.split())
    assert 0 < relative_error(alone, plain) < 0.1
    # Ranks that share a layer's inputs each compute scales for their shard of a row.
    shares_inputs = "-tp" in layout or (method, layout) == ("fp8 --quantize-text", COMMON_TEXT)
    assert_near_one_rank(requests, plain, alone, spread, same_scales=not shares_inputs)


@for_each_row()
def test_exempting_every_layer_gives_the_unquantised_picture(pixels_for, row):
    pictures = partial(pixels_for, row.recipe, row.fit(ROUNDED, ONE_TOKEN, *ONE_STEP))
    assert np.array_equal(pictures("--quantization", "fp8", "--quantization-exempt", "*"), pictures())


MANY_KEYS = replace(PLAIN, width=192, height=192, steps=1)  # more than the 128 that share a scale


def with_real_heads(row):
    return replace(row.recipe, dit_layers=2, real_heads=True)


@for_each_row()
def test_8_bit_attention_changes_only_the_dit_and_by_less_than_fp8(checkpoint_for, row):
    folder = checkpoint_for(with_real_heads(row))
    reference = Reference(folder)
    inputs = reference.stage_inputs(*row.fit(replace(MANY_KEYS, steps=2)))
    flags = ([], [ATTENTION_IN_8_BITS], ["-q", "fp8"])
    plain, ours, fp8 = (probe(Launcher(folder, flags=own), inputs) for own in flags)
    assert [stage for stage in plain if not np.array_equal(ours[stage], plain[stage])] == ["velocity"]
    exact = reference.velocity(inputs)
    errors = [relative_error(stages["velocity"], exact) for stages in (plain, ours, fp8)]
    assert 10 * errors[0] < errors[1] < errors[2]


@for_each_row("layout", lambda row: row.attending_in_8_bits)
def test_8_bit_attention_stays_near_one_rank(pixels_for, row, layout):
    requests = row.fit(ROUNDED, ONE_TOKEN, MANY_KEYS, *ONE_STEP)
    pictures = partial(pixels_for, with_real_heads(row), requests)
    plain, alone, spread = pictures(), pictures(ATTENTION_IN_8_BITS), pictures(ATTENTION_IN_8_BITS, *layout.split())
    assert 0 < relative_error(alone, plain) < 0.02
    # `--usp` and `-tp` deal out whole heads, whereas `--ring` changes which keys share a scale.
    assert_near_one_rank(requests, plain, alone, spread, same_scales="--ring" not in layout)


@for_each_row("flags", lambda row: row.streamed)
def test_streaming_under_the_least_cap_changes_no_pixel(checkpoint_for, pixels_for, monkeypatch, row, flags):
    monkeypatch.setenv("RUST_LOG", "info,omni_models::streaming=debug")
    # Caches spare the second request its prompts and modulation, and the third only its prompts.
    requests = row.fit(replace(ROUNDED, steps=3), replace(ROUNDED, steps=3, seed=1), ONE_TOKEN, WORDY)
    folder, flags = checkpoint_for(row.recipe), flags.split()
    with Launcher(folder, DEVICE, DEVICE_FLAGS).serve(*flags, *least_cap(folder, *flags)) as server:
        streamed = joined([pixels(server.generate(request)) for request in requests])
        log = server.run.stderr.read_text()
    assert "of weights from host memory" in log
    assert "--chunk-tokens" in flags or "out of turn" not in log
    assert np.array_equal(streamed, pixels_for(row.recipe, requests, *flags))


@pytest.fixture(scope="module")
def cached_picture(checkpoint_for):
    """A function from a recipe and a request with a step cache to what the reference draws."""
    reference = cache(lambda recipe: Reference(checkpoint_for(recipe)))
    return cache(lambda recipe, request: step_caches.draw(reference(recipe), request))


@for_each_row()
def test_a_step_cache_matches_its_reference_alone_and_in_a_mixed_batch(checkpoint_for, cached_picture, row):
    requests, expected = row.cached_requests(), partial(cached_picture, row.cached_recipe)
    for request in requests[:-1]:
        assert 1 < sum(map(all, expected(request).computed)) < len(expected(request).computed), request
    assert any(len(set(step)) == 2 for step in expected(requests[0]).computed), "the branches never disagree"
    with Launcher(checkpoint_for(row.cached_recipe)).serve() as server:
        caching.assert_drawn(expected, requests, map(server.generate, requests))
        caching.assert_drawn(expected, requests, generate_in_one_batch(server, requests))


@for_each_row("layout", lambda row: row.cached)
def test_all_ranks_skip_the_same_steps(checkpoint_for, cached_picture, row, layout):
    requests = row.cached_requests()
    with Launcher(checkpoint_for(row.cached_recipe)).serve(*layout.split()) as server:
        caching.assert_drawn(
            partial(cached_picture, row.cached_recipe), requests, generate_in_one_batch(server, requests)
        )
