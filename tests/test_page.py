"""The server's page, in Chromium. Each test leaves a screenshot in its temporary folder."""

import base64
import re
import shutil

import control_miniatures
import numpy as np
import pytest
import serving
import torch
import upscalers
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from release_pictures import FOLDER, model_file

import sdrt

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")]
KEY = "sésame 猫"
PHOTO = FOLDER / "photo.png"
SMALL = {"width": 48, "height": 32, "steps": 2}
_QUIET = ["--no-proxy-server", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def models(sd, tiny_ddpm, tmp_path_factory):
    root = tmp_path_factory.mktemp("private")
    for folder in ("checkpoints", "loras", "upscale_models"):
        (root / folder).mkdir()
    shutil.copytree(sd("sd1").folder, root / "checkpoints/first")
    shutil.copy(model_file("flux2-klein"), root / "checkpoints/klein.gguf")
    shutil.copy(FOLDER / "ink.safetensors", root / "loras")
    shutil.copy(model_file("sd1"), root / "checkpoints")
    sdrt.convert(tiny_ddpm, root / "checkpoints/ddpm.gguf")
    (root / "checkpoints/broken.safetensors").write_text("<html>")
    torch.save(upscalers.random_state("compact", upscale=2), root / "upscale_models/twice.pth")
    control_miniatures.control_net(sd("sd1").pipeline.unet).save_pretrained(root / "controlnet/edges")
    return root


@pytest.fixture(scope="module")
def client(models):
    with serving.server("-m", "first", "--models-dir", models, "--api-key", KEY) as client:
        client.auth = "", KEY
        yield client


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)


@pytest.fixture
def visitor(browser, client, tmp_path):
    """The page before signing in. It must raise no error, and fetch nothing from elsewhere."""
    with browser.new_context(viewport={"width": 1200, "height": 900}) as context:
        page, fetched, errors = context.new_page(), [], []
        page.set_default_timeout(60_000)
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(str(client.base_url))
        yield page
        page.screenshot(path=tmp_path / "page.png")
    assert not errors and all(url.startswith(("http://127.0.0.1:", "data:")) for url in fetched)


@pytest.fixture
def page(visitor):
    sign_in(visitor)
    expect(visitor.locator("[name=width]")).to_have_attribute("placeholder", "64")
    return visitor


def sign_in(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def fill(page, **values):
    page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    for name, value in values.items():
        field = page.locator(f"[name={name}]")
        if value is True:
            field.check()
        elif field.evaluate("(field) => field.tagName") == "SELECT":
            field.select_option(value)
        else:
            field.fill(str(value))


def says(page, pattern):
    expect(page.locator("#status")).to_have_text(re.compile(pattern))


def newest(page):
    return serving.picture(page.locator("figure img").first.get_attribute("src").partition(",")[2])


def generate(page, **values):
    """Returns the picture."""
    fill(page, **values)
    count = page.locator("figure").count()
    page.click("#generate")
    expect(page.locator("#status.error").or_(page.locator("figure").nth(count))).to_be_visible()
    says(page, "^Done")
    return newest(page)


def drop(page, path):
    script = """([name, text]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([Uint8Array.from(atob(text), (x) => x.charCodeAt(0))], name));
        document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
    }"""
    page.evaluate(script, [path.name, base64.b64encode(path.read_bytes()).decode()])


def test_signing_in(visitor):
    page = visitor
    says(page, "^Type this server's API key")
    sign_in(page, "wrong é猫")
    says(page, "^That is not")
    sign_in(page)
    expect(page.locator("[name=model]")).to_have_value("first")
    page.reload()
    expect(page.locator("[name=model]")).to_have_value("first")
    assert page.locator("#sign-in").is_hidden() and not page.locator("figure").count()


def test_text_stays_text_and_notices_and_large_seeds_survive(page):
    prompt = 'a kite <img src=x onerror="document.title=1"> & <b>co</b> "seed": 5, "seed":"6"'
    first = generate(page, **SMALL | {"width": 45}, prompt=prompt, seed=2**63 + 1)
    assert page.locator("figure .prompt").text_content() == prompt and page.title() == "sdrt"
    assert f"Seed: {2**63 + 1}," in first.info["parameters"] and "rounded up to 48" in page.text_content("#notices")
    fill(page, prompt="another", seed=1)
    page.click("figure .reuse")
    says(page, "^The settings were restored")
    assert generate(page).tobytes() == first.tobytes()
    generate(page, model="ddpm", scheduler="", sampling_method="")
    assert "prompt has no effect" in page.text_content("#notices")


def test_a_reload_finds_the_job_and_cancelling_keeps_what_is_finished(page):
    fill(page, prompt="a kite", width=128, height=128, steps=100, batch_count=16)
    page.click("#generate")
    expect(page.locator("#preview")).to_be_visible()
    says(page, "^Picture [2-9] of 16 · Step")
    page.reload()
    says(page, "^Picture [3-9] of 16")
    assert page.input_value("[name=prompt]") == "a kite" and page.input_value("[name=steps]") == "100"
    page.click("#cancel")
    says(page, r"^Cancelled: \d+ of 16 pictures made")
    made = int(page.text_content("#status").split()[1])
    page.reload()
    expect(page.locator("figure")).to_have_count(made)
    assert len({each.get_attribute("src") for each in page.locator("figure img").all()}) == made


def test_a_double_click_removes_one_picture_which_can_be_brought_back(page):
    generate(page, **SMALL, batch_count=3)
    page.locator(".remove").first.dblclick()
    expect(page.locator("figure img:visible")).to_have_count(2)
    page.click(".undo:visible")
    page.locator(".remove").last.click()
    kept = [each.get_attribute("src") for each in page.locator("figure img:visible").all()]
    page.wait_for_timeout(300)
    page.reload()
    expect(page.locator("figure")).to_have_count(2)
    assert [each.get_attribute("src") for each in page.locator("figure img").all()] == kept


def test_dropping_a_picture_restores_its_settings_or_says_what_it_cannot(page, models, tmp_path):
    settings = SMALL | {"clip_skip": 2, "rng": "cpu", "sampling_method": "euler_a", "eta": 0.5, "hires": True}
    [made] = sdrt.load("sd1", "cpu", models_dir=models).generate("a kite <lora:ink:0.5>", **settings)
    sdrt.save(made, tmp_path / "a.webp")
    drop(page, tmp_path / "a.webp")
    says(page, "^The settings were restored")
    assert generate(page).tobytes() == made.tobytes() and "clip_skip 2" in page.text_content("#others")

    [other] = sdrt.load(model_file("sd2"), "cpu", type="f16").generate("a boat", init_img=PHOTO, steps=2)
    sdrt.save(other, tmp_path / "b.png")
    drop(page, tmp_path / "b.png")
    says(page, "^Some settings")
    assert all(words in page.text_content("#notices") for words in ("the model sd2.gguf", "type f16", "photo.png"))
    drop(page, PHOTO)
    says(page, "does not record how it was made")

    page.evaluate("sessionStorage.clear()")
    page.reload()
    page.click("figure .reuse")
    says(page, "^Nothing was restored")


def test_a_broken_model_and_then_a_good_one(page, client):
    fill(page, model="broken")
    says(page, "web page")
    assert "private" not in page.text_content("#status") and page.input_value("[name=model]") == "broken"
    fill(page, model="ddpm")
    says(page, "^$")
    expect(page.locator("[name=width]")).not_to_have_attribute("placeholder", "64")
    assert client.get("/sdapi/v1/options").json()["sd_model_checkpoint"] == "first"  # other clients keep theirs


def test_full_storage_loses_nothing(page, client):
    session = page.context.new_cdp_session(page)
    quota = lambda **size: session.send("Storage.overrideQuotaForOrigin", {"origin": str(client.base_url), **size})
    quota(quotaSize=1)
    made = generate(page, width=256, height=256, steps=1)
    expect(page.locator(".unkept")).to_be_visible()
    page.reload()
    says(page, "^Done")
    assert newest(page).tobytes() == made.tobytes() and "storage is full" in page.text_content("#notices")


def test_a_server_that_stops(visitor):
    page = visitor
    with serving.server("-m", model_file("sd1"), exits_with=[-9]) as own:
        page.goto(str(own.base_url))
        fill(page, model="sd1", width=128, height=128, steps=100, batch_count=16)
        page.click("#generate")
        says(page, "^Picture [2-9] of 16")
        own.process.kill()
        says(page, r"^The server does not answer.*keeps trying; \d+ of 16")
        page.click("#cancel")
        says(page, r"^Cancelled: \d+ of 16")
        made = int(page.text_content("#status").split()[1])
        page.click("#generate")
        says(page, "^The server does not answer. Check that it is running.$")
    assert page.locator("figure").count() == made > 0


def test_the_mask_brush(page):
    fill(page)
    page.get_by_label("Starting picture").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": b"x"})
    says(page, "^a.png is no picture")
    page.get_by_label("Starting picture").set_input_files(PHOTO)
    canvas = page.locator("canvas")
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 8, box["y"] + box["height"] / 4)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 3 / 8, box["y"] + box["height"] / 4)
    page.mouse.up()
    for key in ["ArrowRight"] * 5 + ["ArrowDown"] * 5 + ["Space"]:
        page.keyboard.press(key)
    page.reload()  # which keeps the picture and the strokes
    expect(page.locator("[data-input=init_img].in-use")).to_be_visible()
    changed = (np.asarray(generate(page, steps=2, strength=1)) != np.asarray(Image.open(PHOTO))).any(2)
    assert changed[8, 6:18].all() and changed[24, 36] and changed.mean() < 0.12
    canvas.scroll_into_view_if_needed()


def test_loras_control_pictures_references_hires_and_upscaling(page, models):
    load = lambda model, **more: sdrt.load(model, "cpu", models_dir=models, **more)
    fill(page, model="sd1", prompt="a kite", seed=1, **SMALL)
    page.fill("#lora-weight", "0.5")
    page.click("#add-lora")
    [wanted] = load("sd1").generate("a kite <lora:ink:0.5>", seed=1, hires=True, hires_upscaler="twice", **SMALL)
    assert generate(page, hires=True, hires_upscaler="twice").tobytes() == wanted.tobytes()
    page.click("figure .upscale")
    expect(page.locator("figure .facts").first).to_have_text("sd1 · 192×128 · seed 1")
    assert newest(page).tobytes() == sdrt.load_upscaler("twice", "cpu", models_dir=models).upscale(wanted).tobytes()

    page.uncheck("[name=hires]")
    page.set_input_files("[data-input=control_image] [type=file]", PHOTO)
    steering = {"canny": True, "control_strength": 0.5}
    [wanted] = load("first", control_net="edges").generate("a kite", seed=1, control_image=PHOTO, **steering, **SMALL)
    assert generate(page, model="first", prompt="a kite", **steering).tobytes() == wanted.tobytes()
    page.get_by_label("Take out picture 1").click()

    fill(page, model="klein")
    expect(page.locator("[data-input=ref_images]")).to_be_visible()
    page.locator("figure .edit").nth(1).click()
    says(page, "^Say what to make")
    source = serving.picture(page.locator("figure img").nth(1).get_attribute("src").partition(",")[2])
    [wanted] = load("klein").generate("a kite", seed=1, ref_images=source, **SMALL)
    assert generate(page).tobytes() == wanted.tobytes()


# The least ratio of luminance between any visible text and what is behind it, as WCAG defines that.
_LEAST_CONTRAST = """() => {
    const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
    const linear = (x) => (x <= 10 ? x / 3294 : (x / 269 + 0.052) ** 2.4);
    const luminance = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
    const behind = (x) => {
        const colour = channels(getComputedStyle(x).backgroundColor);
        return colour[3] === 0 ? behind(x.parentElement) : colour;
    };
    const shown = [...document.querySelectorAll("h1, p, li, label, summary, button, a, input, select")];
    return Math.min(...shown.filter((x) => x.checkVisibility()).flatMap((x) => [null, "::placeholder"].map((part) => {
        const pair = [luminance(channels(getComputedStyle(x, part).color)), luminance(behind(x))];
        return Math.max(...pair) / Math.min(...pair);
    })));
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_by_keyboard_at_a_phones_width(scheme, visitor, tmp_path):
    page = visitor
    page.set_viewport_size({"width": 360, "height": 640})
    page.emulate_media(color_scheme=scheme)

    def tab_to(selector):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("(selector) => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"{selector} cannot be reached")

    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.insert_text(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("[name=prompt]")).to_be_focused()
    page.keyboard.type("a red kite")
    tab_to("#generate")
    page.keyboard.press("Enter")
    says(page, "^Done: 1 of 1")
    page.screenshot(path=tmp_path / "first.png")
    tab_to(".remove")
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")  # on Undo
    expect(page.locator("figure img")).to_be_visible()

    fill(page, steps=5000)
    page.locator("[name=steps]").press("Enter")
    says(page, "^steps must be")
    page.locator(".remove").focus()
    expect(page.locator("#status")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360 and page.evaluate(_LEAST_CONTRAST) >= 4.5


def test_a_video_plays(browser, wan):
    with serving.server("-m", wan("i2v-a14b").folder) as client, browser.new_context() as context:
        page = context.new_page()
        page.goto(str(client.base_url))
        expect(page.locator("[name=video_frames]")).to_have_attribute("placeholder", "81")
        fill(page, prompt="a kite", video_frames=9, **SMALL)
        for name in ("init_img", "end_img"):
            page.locator(f"[data-input={name}] [type=file]").set_input_files(PHOTO)
            expect(page.locator(f"[data-input={name}] .thumbnails img")).to_be_visible()
        page.click("#generate")
        says(page, "^Done")
        page.reload()
        expect(page.locator(".facts")).to_contain_text("48×32")
        played = page.locator("video").element_handle()
        serving.until(lambda: played.evaluate("(video) => video.currentTime > 0.2"))
        assert played.evaluate("(video) => video.duration") == pytest.approx(9 / 16, abs=0.01)
        assert page.locator(".save").get_attribute("download").endswith(".mp4")

        body = {"init_images": [serving.base64_of(PHOTO)], **SMALL}
        assert "a video is written as" in client.post("/sdapi/v1/img2img", json=body).text
