"""The HTTP API, as a client sees it."""

import base64
import io
import json
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from tests.process import BASE, IMAGES, draw, get, receive, send
from tests.reference.launcher import Launcher
from tests.reference.matching import pixel_checks


@pytest.fixture(scope="module")
def port(turbo_folder):
    with Launcher(turbo_folder).serve("--served-model-name", "tiny", "alias") as client:
        yield client.port


def images(response):
    assert response.status == 200, response.body
    return [Image.open(io.BytesIO(base64.b64decode(i["b64_json"], validate=True))) for i in response.json()["data"]]


def pixels(response):
    [image] = images(response)
    return np.array(image)


def matches(ours, theirs):
    return all(check.passed for check in pixel_checks(np.array(ours), np.array(theirs)))


def error_of(response, status):
    assert response.status == status, response.body
    assert uuid.UUID(response.headers["x-request-id"]).version == 4
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["code"] == status
    return error


def test_the_reply(port):
    response = draw(port, size="48x32", model="alias", quality="hd", negative_prompt=None)
    reply = response.json()
    assert [(image.format, image.size) for image in images(response)] == [("PNG", (48, 32))]
    assert (reply["size"], reply["output_format"]) == ("48x32", "png")
    assert (reply["data"][0]["seed"], reply["data"][0]["prompt_truncated"]) == (7, False)
    stages = reply["metrics"]["stage_durations"]
    assert stages.keys() == {"queue", "encode", "denoise", "decode", "compress"}
    assert stages["denoise"] > 0
    assert response.headers["x-request-id"] != draw(port).headers["x-request-id"]


def test_probes_and_models(port):
    assert get(port, "/health").json() == {"status": "healthy"}
    assert get(port, "/live").status == 200
    assert [card["id"] for card in get(port, "/v1/models").json()["data"]] == ["tiny", "alias"]


def test_a_reported_seed_draws_the_picture_again(port):
    response = draw(port, n=3, seed=None)
    seeds = [item["seed"] for item in response.json()["data"]]
    assert seeds == list(range(seeds[0], seeds[0] + 3))
    for image, seed in zip(images(response), seeds, strict=True):
        assert matches(image, pixels(draw(port, seed=seed)))


def test_an_odd_size_is_the_centre_of_the_next_multiple(port):
    whole = pixels(draw(port, size="48x32"))
    assert np.array_equal(pixels(draw(port, size="37 \N{MULTIPLICATION SIGN} 17")), whole[7:24, 5:42])


def test_an_overlong_prompt_is_reported(port):
    assert draw(port, prompt="猫 " * 2000).json()["data"][0]["prompt_truncated"]


@pytest.mark.parametrize("size", [(16, 16), (37, 17), (200, 190)], ids=str)
def test_formats_hold_the_same_picture(port, size):
    def decoded(name, kind, quality):
        [image] = images(draw(port, size="{}x{}".format(*size), output_format=name, output_compression=quality))
        assert (image.format, image.size) == (kind, size)
        return image

    def brightness_error(image):
        return np.abs(np.array(image.convert("L"), float) - np.array(exact.convert("L"))).mean()

    exact = decoded("png", "PNG", 100)
    assert np.array_equal(decoded("webp", "WEBP", 100), exact)
    for name, kind in [("JPG", "JPEG"), ("webp", "WEBP")]:
        fine, coarse = (brightness_error(decoded(name, kind, quality)) for quality in (99, 0))
        assert fine <= min(coarse, 2)


def test_files(port):
    one = draw(port, response_format="file")
    assert one.headers["content-type"] == "image/png"
    assert one.headers["content-disposition"].startswith('attachment; filename="image_')
    assert np.array_equal(Image.open(io.BytesIO(one.body)), pixels(draw(port)))

    several = draw(port, response_format="file", n=2)
    assert several.headers["content-type"] == "application/zip"
    with zipfile.ZipFile(io.BytesIO(several.body)) as archive:
        assert archive.namelist() == ["image_0.png", "image_1.png"]
        assert matches(Image.open(archive.open("image_1.png")), pixels(draw(port, seed=8)))


def test_concurrent_requests_each_get_their_own_picture(port):
    def picture(seed):
        fields = {"size": f"{16 + 16 * (seed % 3)}x32", "num_inference_steps": 1 + seed % 4, "guidance_scale": seed % 2}
        return pixels(draw(port, seed=seed, prompt="a kettle " * (seed + 1), **fields))

    with ThreadPoolExecutor(32) as pool:
        together = list(pool.map(picture, range(32)))
    for seed, image in enumerate(together):
        assert matches(image, picture(seed)), seed


@pytest.mark.parametrize(
    ("field", "value", "advice"),
    [
        ("prompt", "  ", "blank"),
        ("prompt", ["a"], "a string"),
        ("prompt", "a" * 32_001, "32000 characters"),
        ("size", "100000x10000", "pixels"),
        ("size", 512, "a string"),
        ("n", "two", "an integer"),
        ("seed", 1.5, "an integer"),
        ("seed", 2**64, "an integer"),
        ("guidance_scale", "high", "a number"),
        ("num_inference_steps", -1, "1 to 200"),
        ("generator_device", "cuda", "runs on the CPU"),
        ("response_format", "url", "b64_json"),
        ("stream", True, "omit it"),
        ("extra_params", 3, "an object"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_field_is_named(port, field, value, advice):
    error = error_of(draw(port, **{field: value}), 400)
    assert error["param"] == field
    assert advice in error["message"]


@pytest.mark.parametrize("body", [b"", b"[]", b'{"prompt": ', b'{"prompt": "\xff"}', b"[" * 1000], ids=len)
def test_a_body_that_is_not_a_json_object(port, body):
    assert "JSON object" in error_of(receive(send(port, "POST", IMAGES, body)), 400)["message"]


def test_other_errors_use_the_envelope(port):
    assert "tiny, alias" in error_of(draw(port, model="dall-e-3"), 404)["message"]
    assert IMAGES in error_of(get(port, "/v1/images"), 404)["message"]
    assert "1048576 bytes" in error_of(draw(port, user="a" * 2**20), 413)["message"]
    wrong_method = get(port, IMAGES)
    error_of(wrong_method, 405)
    assert wrong_method.headers["allow"] == "POST"


def test_an_api_key_guards_the_api_but_not_the_probes(turbo_folder):
    with Launcher(turbo_folder).serve("--api-key", "old", "new") as client:

        def with_key(key):
            headers = {"Authorization": f"Bearer {key}"}
            return receive(send(client.port, "POST", IMAGES, json.dumps(BASE).encode(), headers))

        assert [with_key(key).status for key in ("old", "new", "ne", "")] == [200, 200, 401, 401]
        error_of(draw(client.port), 401)
        error_of(get(client.port, "/v1/models"), 401)
        assert get(client.port, "/live").status == 200
