"""`/openapi.json` is written by hand, so these hold the server to it."""

import json

import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate

from tests.process import BASE, IMAGES, draw, get, receive, send
from tests.replies import CHAT, error_of, events

BODIES = {
    IMAGES: BASE | {"size": "16x16"},
    CHAT: {"messages": [{"role": "user", "content": "a kettle"}], "size": "16x16", "num_inference_steps": 1},
}


@pytest.fixture(scope="module")
def port(turbo):
    return turbo.omni.port


@pytest.fixture(scope="module")
def document(port):
    return get(port, "/openapi.json").json()


def post(port, route, **fields):
    return receive(send(port, "POST", route, json.dumps(BODIES[route] | fields).encode()))


def test_the_document_is_valid_and_its_routes_answer(port, document):
    validate(document)
    for path, methods in document["paths"].items():
        assert (post(port, path) if "post" in methods else get(port, path)).status == 200, path


@pytest.mark.parametrize(("route", "schema"), [(IMAGES, "ImageRequest"), (CHAT, "ChatRequest")])
def test_every_field_is_read_and_has_the_stated_limits(port, document, route, schema):
    schemas = document["components"]["schemas"]
    for name, rule in (schemas["Sampling"]["properties"] | schemas[schema]["properties"]).items():
        good = [rule[key] for key in ("minimum", "maximum", "default") if key in rule]
        bad = [7 if rule.get("type") == "string" else "seven"]
        bad += [rule[key] + beyond for key, beyond in [("minimum", -1), ("maximum", 1)] if key in rule]
        bad += ["a" * (rule["maxLength"] + 1)] if "maxLength" in rule else []
        bad += ["unlisted"] if "enum" in rule else []
        for value in good:
            assert post(port, route, **{name: value}).status != 400, (name, value)
        for value in bad:
            assert error_of(post(port, route, **{name: value}), 400)["param"] == name


def test_replies_have_the_stated_shapes(port, document):
    stream = events(draw(port, stream=True, partial_images=1))
    replies = [
        ("Images", draw(port).json()),
        ("ChatCompletion", post(port, CHAT).json()),
        ("Models", get(port, "/v1/models").json()),
        ("Status", get(port, "/v1/status").json()),
        ("Error", draw(port, n=0).json()),
        *(("ImageEvent", data) for kind, data in stream if kind != "progress"),
    ]
    for schema, reply in replies:
        Draft202012Validator(document | {"$ref": f"#/components/schemas/{schema}"}).validate(reply)
