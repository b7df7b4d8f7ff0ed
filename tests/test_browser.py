import io
import os
import re
import sys
import zipfile

import pytest
import torch
from browsing import expect, go, server, settle, tile, visitor
from helpers import accuracy
from torch import nn

import dpmerge


@pytest.fixture(scope="module")
def url(tmp_path_factory, demo_cache):
    folder = tmp_path_factory.mktemp("app")
    (folder / "home").mkdir()
    (folder / "home" / "demo").symlink_to(demo_cache)
    with server([sys.executable, "-m", "dpmerge", "app"], folder) as address:
        yield address


def upload(page, files, box=0):
    page.locator("input[type=file]").nth(box).set_input_files(files)


def with_own_models(page, trio):
    go(page, "Models")
    upload(page, [*sorted(trio.glob("*.pt")), trio / "runs.csv"])
    expect(page.get_by_text("Added loose.pt")).to_be_visible()
    settle(page)
    upload(page, trio / "validation.csv", 1)
    expect(page.get_by_text("397 examples of 64 inputs")).to_be_visible()
    settle(page)


def set_target(page, value):
    page.get_by_label("Target: ε at most", exact=True).fill(str(value))
    page.keyboard.press("Enter")
    expect(tile(page, "certified")).to_contain_text(re.compile(f"(within|over) {value}"))
    settle(page)


def tick(page, name):
    page.get_by_text(name, exact=True).first.click()
    settle(page)


def drag(page, name, share):
    slider = page.get_by_role("slider", name=f"Weight of {name}")
    track = page.get_by_test_id("stSlider").filter(has=slider).bounding_box()
    thumb = slider.locator("xpath=../..").bounding_box()
    y = thumb["y"] + thumb["height"] / 2
    page.mouse.move(thumb["x"] + thumb["width"] / 2, y)
    page.mouse.down()
    page.mouse.move(track["x"] + share * track["width"], y, steps=5)
    page.mouse.up()


def download(page, button):
    page.get_by_role("button", name=button, exact=True).click()
    with page.expect_download() as event:
        page.get_by_role("button", name="Download the export").click()
    return zipfile.ZipFile(io.BytesIO(event.value.path().read_bytes()))


def test_the_first_screen_is_the_demo_and_fits_a_projector(url):
    with visitor(url) as page:
        expect(tile(page, "certified")).to_contain_text("ε 0.451 ✓ within 0.5")
        expect(page.get_by_text("public data")).to_be_in_viewport(ratio=1)
        expect(page.get_by_text("Best average (LC)")).to_be_visible()
        expect(page.get_by_role("button", name="Export this merge")).to_be_in_viewport(ratio=1)
        settle(page)
        if path := os.environ.get("DPMERGE_SCREENSHOT"):
            page.screenshot(path=path)
        set_target(page, 0.3)
        page.get_by_role("button", name="Find best").click()
        expect(page.get_by_text("unmerged")).to_be_visible()
        expect(tile(page, "certified")).to_contain_text("ε 0.250")


def test_upload_drag_and_export(url, trio, tmp_path):
    with visitor(url) as page:
        with_own_models(page, trio)
        upload(
            page,
            {"name": "cut.pt", "mimeType": "", "buffer": (trio / "loose.pt").read_bytes()[:900]},
        )
        expect(page.get_by_text("cut.pt: this is not a model file")).to_be_visible()
        go(page, "Merge")
        set_target(page, 9)
        before = tile(page, "certified").inner_text()
        tick(page, "loose")
        expect(tile(page, "certified")).not_to_have_text(before, use_inner_text=True)
        before = {name: tile(page, name).inner_text() for name in ("stepwise", "accuracy")}
        drag(page, "strict", 0.85)
        for name, text in before.items():
            expect(tile(page, name)).not_to_have_text(text, use_inner_text=True)
        settle(page)
        shown = tile(page, "accuracy").inner_text()
        page.reload()
        expect(tile(page, "accuracy")).to_have_text(shown, use_inner_text=True)
        go(page, "Export")
        download(page, "Export").extractall(tmp_path)
    module = nn.Linear(64, 10)
    module.load_state_dict(torch.load(tmp_path / "public" / "model.pt"), strict=True)
    assert f"{accuracy(module):.1%}" == re.search(r"[\d.]+%", shown)[0]
    assert dpmerge.verify(tmp_path).ok


def test_a_risky_draw_waits_for_its_acknowledgement(url, trio):
    with visitor(url) as page:
        with_own_models(page, trio)
        go(page, "Merge")
        tick(page, "Pick one at random (RS)")
        tick(page, "loose")
        set_target(page, 4)
        before = tile(page, "certified").inner_text()
        drag(page, "loose", 0.2)
        expect(tile(page, "certified")).not_to_have_text(before, use_inner_text=True)
        settle(page)
        go(page, "Export")
        expect(page.get_by_role("button", name="Draw once and export")).to_be_disabled()
        page.get_by_text("I accept this").click()
        bundle = download(page, "Draw once and export")
    assert b"over-target-draw" in bundle.read("internal/record.json")


def test_typed_metadata_and_users_text(url, trio):
    name = "<b>x ![y](/z.png) $a$"
    table = f"name,sigma,q,accuracy\n{name},1.5,0.02,0.8\n".encode()
    with visitor(url) as page:
        go(page, "Models")
        upload(page, {"name": "runs.csv", "mimeType": "text/csv", "buffer": table})
        expect(page.get_by_text(f"({name}): ε needs steps")).to_be_visible()
        settle(page)
        page.get_by_test_id("stDataFrame").click(position={"x": 70, "y": 50})
        for _ in range(4):
            page.keyboard.press("ArrowRight", delay=100)
        page.keyboard.press("Enter")
        page.locator(".gdg-input").fill("1000")
        page.keyboard.press("Enter")
        expect(page.get_by_role("cell", name="1.97", exact=True)).to_be_visible()
        go(page, "Merge")
        expect(page.locator(".annotation-text", has_text=name)).to_be_visible()


def test_a_workspace_is_private_and_can_be_saved_deleted_and_opened(url, trio, tmp_path):
    with visitor(url) as page:
        with_own_models(page, trio)
        stranger = page.context.browser.new_context().new_page()
        stranger.goto(f"{url}/models")
        stranger.get_by_text("My models").click()
        expect(stranger.get_by_text("How each model was trained")).to_be_visible()
        settle(stranger)
        expect(stranger.get_by_text("strict")).to_have_count(0)
        go(page, "Workspace")
        with page.expect_download() as event:
            page.get_by_role("button", name="Save the workspace").click()
        event.value.save_as(tmp_path / "saved.dpmerge")
        page.get_by_role("button", name="Delete my uploads").click()
        page.get_by_role("button", name="Yes, delete them").click()
        expect(page.get_by_text("are deleted")).to_be_visible()
        go(page, "Merge")
        expect(page.get_by_text("public data")).to_be_visible()
        go(page, "Workspace")
        upload(page, tmp_path / "saved.dpmerge")
        page.get_by_role("button", name="Open it").click()
        expect(page.get_by_text("The workspace is open")).to_be_visible()
        go(page, "Models")
        expect(page.get_by_text("397 examples of 64 inputs")).to_be_visible()
        expect(page.get_by_role("cell", name="strict").first).to_be_visible()
