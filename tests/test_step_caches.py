"""Step caches with adapters and streaming, and their settings. tests/test_families.py compares them on every family."""

import json
from dataclasses import replace
from functools import cache, partial

import pytest
from PIL import Image

from tests.adapted import LEAST_EFFECT, Adapted, mean_difference
from tests.batching import generate_in_one_batch
from tests.caching import assert_drawn, cached
from tests.process import BASE, draw, launch
from tests.reference import step_caches
from tests.reference.launcher import Launcher
from tests.reference.pipeline import Reference
from tests.reference.updates import merged
from tests.replies import chat, error_of, events, matches, pixels, warned
from tests.test_families import QWEN_IMAGE, QWEN_IMAGE_EDIT, TABLE, Z_IMAGE
from tests.test_streaming import least_cap

ALWAYS = {"cache_backend": "cache_dit", "cache_config": {"residual_diff_threshold": 1}, "num_inference_steps": 9}
"""After the four steps of warm-up, this skips three, computes one and skips one."""


def test_teacaches_defaults(edit):
    request = cached(QWEN_IMAGE_EDIT.cached_requests()[1], "tea_cache")
    reply = edit.omni.generate(request)
    assert_drawn(partial(step_caches.draw, edit.diffusers), [request], [reply])
    assert 1 < reply.pictures[0].computed_steps < request.steps


@pytest.mark.parametrize("row", [row for row in TABLE if row.model.startswith("flux")], ids=lambda row: row.model)
def test_teacache_has_a_polynomial_of_its_own_for_flux(checkpoint_for, row):
    flux = [498.651651, -283.781631, 55.8554382, -3.82021401, 0.264230861]
    configs = [{}, {"coefficients": flux}, {"coefficients": step_caches.TEA_DEFAULTS["coefficients"]}]
    request = replace(row.cached_requests()[1], steps=30)
    with Launcher(checkpoint_for(row.recipe)).serve() as server:
        replies = [server.generate(cached(request, "tea_cache", rel_l1_thresh=5, **config)) for config in configs]
    default, stated, qwens = (reply.pictures[0].pixels().tobytes() for reply in replies)
    assert default == stated != qwens


@pytest.mark.parametrize("row", [Z_IMAGE, QWEN_IMAGE_EDIT], ids=lambda row: row.model)
def test_adapters_stay_with_their_sequences_when_others_leave_the_batch(checkpoint_for, pair_for, tmp_path, row):
    adapted, reference = Adapted(checkpoint_for(row.cached_recipe), tmp_path), pair_for(row.cached_recipe).diffusers
    first, second = adapted.adapter(), adapted.adapter(rank=3)
    *_, extrapolating, limited, uncached = row.cached_requests()
    adapters = {extrapolating: first, limited: second, replace(uncached, steps=10): first}

    @cache
    def with_adapter(request):
        [(name, scale)], bare = request.lora, replace(request, lora=())
        with merged(reference.pipe.transformer, [(adapted.updates[name], scale)]):
            drawn = step_caches.draw(reference, bare)
        assert mean_difference(drawn.pixels, step_caches.draw(reference, bare).pixels) > LEAST_EFFECT
        return drawn

    requests = [replace(request, lora=((name, 1.0),)) for request, name in adapters.items()]
    with adapted.serve() as server:
        assert_drawn(with_adapter, requests, map(server.generate, requests))
        assert_drawn(with_adapter, requests, generate_in_one_batch(server, requests))


def test_streamed_weights_survive_skipped_blocks(checkpoint_for):
    folder, requests = checkpoint_for(QWEN_IMAGE.recipe), QWEN_IMAGE.cached_requests()[1:3]
    with Launcher(folder).serve(*least_cap(folder)) as server:
        assert_drawn(partial(step_caches.draw, Reference(folder)), requests, map(server.generate, requests))
        assert "of weights from host memory" in server.run.stderr.read_text()


def test_a_tight_cap_keeps_room_for_the_cache_of_the_flags(turbo_folder, tmp_path):
    flags = ["--cache-backend", "cache_dit", "--cache-config", '{"enable_taylorseer": true, "taylorseer_order": 4}']
    reserved = ["--reserve-size", "288x288"]
    longest = {"prompt": "a kettle " * 200, "max_sequence_length": 1024, "guidance_scale": 2}
    without, cap = least_cap(turbo_folder, *reserved), least_cap(turbo_folder, *reserved, *flags)
    assert float(cap[1]) > float(without[1])
    with launch(turbo_folder, *flags, *reserved, *cap) as server:
        assert draw(server.port, size="288x288", num_inference_steps=1, **longest).status == 200
    with launch(turbo_folder, *reserved, *without) as server:
        cache = {"cache_backend": flags[1], "cache_config": flags[3]}
        error = error_of(draw(server.port, size="288x288", num_inference_steps=1, **longest, **cache), 400)
        assert error["param"] == "cache_backend"
        assert "set `cache_backend` to `none`" in error["message"]

    flags += ["--model", turbo_folder, "--size", "288x288", "--steps", 1, "-o", tmp_path / "a.png"]
    with launch("generate", "a kettle", *flags, *without) as process:
        assert f"`{' '.join(cap)}`" in process.error()


def test_the_flags_are_defaults_that_a_request_overrides(turbo, turbo_folder, tmp_path):
    flags = ["--cache-backend", "cache_dit", "--cache-config", json.dumps(ALWAYS["cache_config"])]
    shortened, whole = pixels(draw(turbo.omni.port, **ALWAYS)), pixels(draw(turbo.omni.port, num_inference_steps=9))
    assert not matches(shortened, whole)
    with launch(turbo_folder, *flags) as server:
        for fields, picture, steps in [
            ({}, shortened, 5),
            ({"cache_backend": "none"}, whole, 9),
            ({"cache_config": {"residual_diff_threshold": 0}}, whole, 9),
        ]:
            response = draw(server.port, num_inference_steps=9, **fields)
            assert matches(pixels(response), picture)
            assert (response.json()["data"][0]["computed_steps"], response.json()["warnings"]) == (steps, [])

    flags += ["--size", BASE["size"], "--seed", BASE["seed"], "--steps", 9, "-o", tmp_path / "a.png"]
    with launch("generate", BASE["prompt"], "--model", turbo_folder, *flags) as process:
        process.succeeds()
    assert matches(Image.open(tmp_path / "a.png"), shortened)


@pytest.mark.parametrize(
    ("flags", "warning"),
    [([], "--cache-config has no effect unless"), (["--cache-backend", "tea_cache"], "--cache-config: in a request")],
)
def test_a_server_warns_of_a_config_that_its_cache_does_not_read(turbo_folder, flags, warning):
    with launch(turbo_folder, "--cache-config", '{"max_warmup_steps": 2}', *flags) as server:
        server.await_health()
        assert warning in server.stderr


def test_streams_and_chat_report_the_computed_steps(turbo):
    assert events(draw(turbo.omni.port, stream=True, **ALWAYS))[-1][1]["computed_steps"] == 5
    assert chat(turbo.omni.port, **BASE | ALWAYS).json()["choices"][0]["message"]["content"][0]["computed_steps"] == 5


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"scm_steps_mask_policy": "fast"}, "`scm_steps_mask_policy`, which is not supported"),
        ({"scm_steps_policy": "static"}, "`scm_steps_policy` that must be `dynamic`"),
        ({"Fn_compute_blocks": 0}, "`Fn_compute_blocks` that must be from 1"),
        ({"Fn_compute_blocks": 2, "Bn_compute_blocks": 1}, "add up to 3, and the model has 3"),
        ({"coefficients": [1, 0]}, "`coefficients` that must be a list of 5"),
        ("{max_warmup_steps: 2}", "must be a JSON object"),
    ],
    ids=str,
)
def test_a_bad_config_is_refused_by_name(turbo, config, named):
    error = error_of(draw(turbo.omni.port, cache_backend="cache_dit", cache_config=config), 400)
    assert error["param"] == "cache_config"
    assert named in error["message"]


def test_another_cache_is_refused_and_a_key_without_effect_is_warned_of(turbo):
    assert error_of(draw(turbo.omni.port, cache_backend="mag_cache"), 400)["param"] == "cache_backend"
    config = {"rel_l1_thresh": 0.3, "scm_steps_mask_policy": None, "scm_steps_policy": "dynamic"}
    for backend, names in [("tea_cache", []), ("cache_dit", ["cache_config.rel_l1_thresh"]), (None, ["cache_config"])]:
        assert warned(draw(turbo.omni.port, cache_backend=backend, cache_config=config).json()) == names


def test_an_order_without_taylorseer_is_warned_of(turbo):
    for config, warnings in (({}, ["cache_config.taylorseer_order"]), ({"enable_taylorseer": True}, [])):
        reply = draw(turbo.omni.port, cache_backend="cache_dit", cache_config=config | {"taylorseer_order": 2})
        assert warned(reply.json()) == warnings


@pytest.mark.parametrize(("name", "backend"), [("enable_teacache", "tea_cache"), ("enable_cache_dit", "cache_dit")])
def test_another_programs_switch_must_agree_with_the_cache(turbo, name, backend):
    for is_on, chosen in ((True, backend), (False, "none")):
        assert warned(draw(turbo.omni.port, cache_backend=chosen, **{name: is_on}).json()) == [name]
        assert error_of(draw(turbo.omni.port, cache_backend=chosen, **{name: not is_on}), 400)["param"] == name
