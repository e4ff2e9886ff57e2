"""The playground in headless Chromium, against the demo."""

import json
import os
import re
import shutil
import subprocess
from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.process import IMAGES, TIMEOUT, get, launch, send
from tests.replies import await_idle, metrics

KEY = "open-sésame"
AUTHORIZATION = {"Authorization": f"Bearer {KEY}".encode()}
OFF_THE_NETWORK = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
ECHOING_CURL = r"""curl() { printf '%s\0' "$@"; command curl "$@"; }"""
RECORD_STAGE = """() => {
    const picture = document.getElementById("picture"), step = document.getElementById("step");
    window.seen = [];
    new MutationObserver(() => seen.push(picture.alt)).observe(picture, {attributeFilter: ["src"]});
    new MutationObserver(() => seen.push(step.textContent)).observe(step, {childList: true});
}"""
MIDDLE_PIXEL = """async image => {
    await image.decode();
    const context = new OffscreenCanvas(1, 1).getContext("2d");
    context.drawImage(image, -image.naturalWidth / 2, -image.naturalHeight / 2);
    return [...context.getImageData(0, 0, 1, 1).data];
}"""

expect.set_options(timeout=TIMEOUT * 1000)


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the playground's tests need `chromium` on PATH")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=OFF_THE_NETWORK) as browser,
    ):
        yield browser


@pytest.fixture(scope="module")
def server():
    with launch("demo", "--usp", 2, "--max-queue", 1, "--api-key", KEY) as server:
        server.await_health()
        yield server


@pytest.fixture
def locked_page(browser, server):
    """The page before it has the key. It must not throw, break its own policy, or ask anything of another host."""
    origin, faults = f"http://127.0.0.1:{server.port}/", []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], reduced_motion="reduce") as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.removeprefix("blob:").startswith(origin) or faults.append(sent.url))
        page.goto(origin)
        yield page
    assert faults == []


@pytest.fixture
def page(locked_page):
    enter_key(locked_page, KEY)
    expect(locked_page.locator("#state")).to_have_text("Ready")
    return locked_page


def field(page, label):
    return page.get_by_label(label, exact=True)


def enter_key(page, key):
    field(page, "API key").fill(key)
    field(page, "API key").press("Enter")


def generate(page, prompt, **settings):
    for label, value in ({"Width": 64, "Height": 64, "Steps": 2} | settings).items():
        field(page, label).fill(str(value))
    field(page, "Prompt").fill(prompt)
    field(page, "Prompt").press("Enter")


def test_a_prompt_gives_previews_then_its_picture_and_another_is_cancelled(page, server):
    prompt = "a big red circle on a white background"
    expect(page.locator("#facts dd")).to_have_text(["demo", "CPU", "--usp 2", "2", "0 running, 0 waiting"])
    page.evaluate(RECORD_STAGE)
    generate(page, prompt, Width=128, Height=96, Steps=8, Seed=1)
    picture, gallery = page.locator("#picture"), page.locator("#gallery li")
    expect(gallery).to_have_text([re.compile(r"Seed 1\d+\.\d+ s")])
    seen = page.evaluate("seen")
    assert [text for text in seen if text in {"Preview", prompt}] == ["Preview"] * 3 + [prompt]
    assert seen.index("Step 1 of 8") < seen.index("Preview") < seen.index("Step 7 of 8")
    red, green, blue, _ = picture.evaluate(MIDDLE_PIXEL)
    assert red > 2 * max(green, blue)
    assert picture.evaluate("image => [image.naturalWidth, image.naturalHeight]") == [128, 96]

    before = metrics(server.port)
    generate(page, "a blue square", Width=384, Height=384, Steps=200)
    expect(page.locator("#step")).to_contain_text("of 200")
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("alert")).to_have_text("Cancelled.")
    await_idle(server.port)
    assert (metrics(server.port) - before)["requests_failed_total:cancelled"] == 1
    expect(picture).to_have_attribute("alt", prompt)
    expect(gallery).to_have_count(1)


def test_a_prompt_stays_text_in_the_page_and_in_the_shell(page, tmp_path):
    prompt = (
        """<img src=x onerror="alert(1)"><b>a star</b> it's '; touch a; '$(touch b) `touch c` \\' !!\n猫\x7f\u202e"""
    )
    seed = 2**64 - 1
    page.set_viewport_size({"width": 320, "height": 640})
    generate(page, prompt, Seed=seed)
    expect(page.locator("#gallery li")).to_contain_text([f"Seed {seed}"])
    assert page.locator("#caption-prompt").text_content() == prompt
    assert page.locator("b, [onerror]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 320

    page.get_by_role("button", name="Copy").click()
    expect(page.locator("#copy")).to_have_text("Copied")
    command = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in command
    assert command.replace("\n", "").isprintable()
    variables = {"PATH": os.environ["PATH"], "OMNI_API_KEY": KEY}
    script = f"{ECHOING_CURL}; {command}"
    output = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, env=variables, timeout=TIMEOUT)
    words = output.split(b"\0")
    assert json.loads(words[words.index(b"-d") + 1]).items() >= {"prompt": prompt, "seed": seed}.items()
    assert [file.name for file in tmp_path.iterdir()] == ["out.png"]
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.path().read_bytes() == (tmp_path / "out.png").read_bytes()


def test_a_wrong_key_is_refused_and_the_right_one_outlasts_a_reload(locked_page, server):
    page = locked_page
    assert get(server.port, "/").headers["content-security-policy"].startswith("default-src 'none';")
    expect(page.locator("#state")).to_have_text("Key needed")
    enter_key(page, "wrong")
    expect(page.locator("#key-message")).to_contain_text("refused")
    enter_key(page, KEY)
    expect(field(page, "API key")).to_be_hidden()
    page.reload()
    page.get_by_role("button", name="Sunset").click()
    expect(field(page, "Prompt")).to_have_value("a red circle on the left at sunset")


def test_a_refusal_names_its_field_or_the_full_queue(page, server):
    alert = page.get_by_role("alert")
    generate(page, "a star", Steps=201)
    expect(alert).to_have_text("Steps must be from 1 to 200, not 201.")
    expect(field(page, "Steps")).to_be_focused()
    expect(field(page, "Steps")).to_have_attribute("aria-invalid", "true")

    crowd = {"prompt": "a heart", "n": 10, "size": "512x512", "num_inference_steps": 200}
    with closing(send(server.port, "POST", IMAGES, json.dumps(crowd).encode(), AUTHORIZATION)):
        expect(page.locator("#facts")).not_to_contain_text(" 0 waiting")
        generate(page, "a star")
        expect(alert).to_have_text(re.compile(r"The queue is full\. Try again in about \d+ s\."))
    expect(page.locator("[aria-invalid=true]")).to_have_count(0)


def test_the_page_follows_the_status(page):
    """The demo passes through its states too quickly to be seen, and has only one kind of guidance."""
    field(page, "Guidance").fill("2.5")
    expect(page.locator("#curl")).to_contain_text('"guidance_scale": 2.5')
    defaults = {"size": "1328x1328", "num_inference_steps": 50, "true_cfg_scale": 4}
    model = {"device": "cuda", "layout": "one rank", "ranks": 1, "defaults": defaults}
    status = {"state": "fetching the model", "model": None, "waiting": 0, "running": 0}
    page.route("**/v1/status", lambda route: route.fulfill(json=status))
    expect(page.locator("#banner")).to_contain_text("The server is fetching the model.")

    status |= {"state": "restarting", "model": model}
    expect(page.locator("#state")).to_have_text("Restarting")
    expect(field(page, "Steps")).to_have_attribute("placeholder", "50")
    expect(page.locator("#curl")).to_contain_text('"true_cfg_scale": 2.5')
    expect(page.locator("#curl")).not_to_contain_text("guidance_scale")

    page.route("**/v1/**", lambda route: route.abort())
    generate(page, "a star")
    expect(page.get_by_role("alert")).to_contain_text("The connection to the server failed")
    expect(page.locator("#state")).to_have_text("Unreachable")
