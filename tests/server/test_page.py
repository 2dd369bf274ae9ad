"""The page, in Chromium. With no browser these are skipped, unless CI says that it needs one."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import bier_jax

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(
    not CHROMIUM and not os.environ.get("BIER_TESTS_NEED_BROWSER"), reason="chromium is not on PATH"
)
expect.set_options(timeout=60_000)
HAND_OVER = """([kind, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], "<s>photo</s>.png"));
  const init = {bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data};
  document.body.dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, init));
}"""


@pytest.fixture(scope="module")
def browser():
    assert CHROMIUM, "chromium is not on PATH"
    with sync_playwright() as playwright:
        offline = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=offline)


@pytest.fixture
def page(browser):
    """At a phone's width. It may raise no error, break no policy and ask no other host."""
    page, faults = browser.new_page(viewport={"width": 360, "height": 740}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda asked: "//127.0.0.1:" in asked.url or faults.append(asked.url))
    yield page
    page.close()
    assert faults == []


def hand_over(page, kind, data):
    page.evaluate(HAND_OVER, [kind, list(data)])


def test_a_photo_is_picked_filtered_and_followed_by_keyboard(page, client, photos, markup):
    # Listening starts in the background, so a key could outrun a listener that is added later.
    page.on("filechooser", lambda chooser: chooser.set_files(photos / "class 05/0.png"))
    page.goto(str(client.base_url))
    expect(page.locator("#summary")).to_have_text("144 images, 24 labels")
    expect(page.get_by_role("button", name="Choose a photo")).to_be_focused()
    page.keyboard.press("Enter")

    labels = page.locator("#matches b")
    expect(labels).to_have_count(24)
    expect(labels.first).to_have_text(markup)
    expect(page.locator("#verdict-title")).to_have_text(markup)
    expect(page.locator("#matches img").first).to_have_js_property("naturalWidth", 10)

    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.get_by_label("<i>aisle</i>").select_option("<u>1</u>")
    page.get_by_label("One match for each label").press("Space")
    expect(labels).to_have_count(8)
    assert sorted(labels.all_inner_texts()) == [f"class {n:02}" for n in range(1, 24, 3)]
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    second = labels.nth(1).inner_text()
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(labels.first).to_have_text(second)
    expect(page.locator("#matches .score").first).to_have_text("1.00")
    expect(page.locator("#verdict-title")).to_have_text(second)

    page.get_by_label("<i>aisle</i>").select_option("")
    page.locator("[data-column=label]").select_option(markup)
    expect(labels).to_have_text([markup])
    assert page.locator("i, u, s, img[src=x], b b, h2 b").count() == 0
    assert page.title() == "Search by photo"


def test_a_small_gallery_behind_a_token_takes_a_drop_and_a_paste(
    page, serving, model, photos, tmp_path
):
    folder = tmp_path / "mugs"
    folder.mkdir()
    mugs = {name: (photos / f"class {name}/0.png").read_bytes() for name in ("00", "01")}
    for name, data in mugs.items():
        (folder / f"{name}.png").write_bytes(data)
    bier_jax.index(folder, tmp_path / "small.db", model)
    with serving(tmp_path / "small.db", token="a-secret-of-some-length") as client:
        page.goto(str(client.base_url))
        token = page.get_by_label("token")
        token.fill("wrong")
        token.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("not this gallery's token")
        token.fill("a-secret-of-some-length")
        token.press("Enter")
        expect(page.locator("#pick")).to_be_visible()

        hand_over(page, "drop", b"no image")
        expect(page.get_by_role("alert")).to_contain_text("not an image")
        hand_over(page, "drop", mugs["00"])
        expect(page.locator("#matches b")).to_have_text(["00.png", "01.png"])
        expect(page.locator("#matches img").first).to_have_js_property("naturalWidth", 10)
        expect(page.locator("#pick-note")).to_have_text("<s>photo</s>.png")
        expect(page.get_by_role("alert")).to_be_hidden()
        expect(page.locator("#verdict")).to_be_hidden()

        for name in mugs:
            os.renames(folder / f"{name}.png", folder / f"mug {name}" / f"{name}.png")
        bier_jax.index(folder, tmp_path / "small.db", model)
        hand_over(page, "paste", mugs["01"])
        expect(page.locator("#matches b")).to_have_text(["mug 01", "mug 00"])
        expect(page.locator("#verdict")).to_contain_text("too few labelled photos")
