"""The review page in a real browser, from keys and clicks to a corrected table."""

import json
import shutil

import pytest

from feature_extraction.common.folders import as_path
from hidc_tce_jax.data.labels import Column
from hidc_tce_jax.data.readers.root import read_listing
from hidc_tce_jax.reporting.corrections import TableCell, apply_corrections
from hidc_tce_jax.reporting.page.review_page import Question, write_review
from hidc_tce_jax.settings import DataSettings

from ...support import write_images

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]

TEXTS = [
    "=1+1",
    "'=x",
    '"a", b',
    "</script><img src=x onerror=alert(1)>'",
    "[猫]",
    "-5",
    "@\\",
    "007",
]
IMAGES = [f"{start}{n}.png" for n, start in enumerate(["-", "=", "'", "é #", *"abcdef"])]


def write_page(folder, last="red"):
    """Every colour but the last is a suspect, and each has another of the `TEXTS` suggested."""
    write_images(folder, IMAGES)
    colours = [*TEXTS, "red", last]
    records = [
        {"image": image, "sku": f"<b>{n}", "colour": colours[n], "marks": []}
        for n, image in enumerate(IMAGES)
    ]
    (folder / "t.json").write_text(json.dumps(records))
    settings = DataSettings(root=str(folder / "t.json"), columns="colour,marks")
    listing = read_listing(settings)

    def question(n, column, old, likeliest):
        photos = {IMAGES[n]: listing.images / IMAGES[n]}
        return Question(TableCell.of(listing.rows[n], column, old), photos, likeliest, 0.02)

    suspects = [
        question(n, "colour", [colours[n]], [([TEXTS[n - 1]], 0.9), (["pink"], 0.05)])
        for n in range(9)
    ]
    blanks = [question(n, "marks", [], [(["bar", "dot"], 0.6)]) for n in (8, 9)]
    columns = Column("colour", (*TEXTS, "red")), Column("marks", ("bar", "dot"), ((0, 1),))
    write_review(as_path(folder / "page.html"), listing, settings, columns, suspects, blanks)
    return (folder / "page.html").as_uri(), records


@pytest.fixture
def page():
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM)
        page, faults = browser.new_context(offline=True).new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.on("dialog", lambda dialog: faults.append(dialog.dismiss()))
        yield page
        browser.close()
    assert not faults


def test_cells_are_settled_undone_kept_saved_and_applied(page, tmp_path):
    def progress():
        return page.inner_text("#progress")

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    address, records = write_page(tmp_path / "shop")
    page.goto(address)
    cells = page.locator(".cell")
    assert page.locator("h3 bdi").first.inner_text() == "<b>0"
    assert page.evaluate("[...document.images].map((image) => image.naturalWidth)") == [256] * 11
    assert page.is_disabled("#save")

    press("2", "b", "u", "u")
    assert progress() == "0 of 11 settled, 0 changed"
    press(*"1" * 8, "k", "o")
    page.keyboard.type("DOT ; kub1")  # These letters are keys outside the field.
    press("Enter")
    assert progress() == "10 of 11 settled, 9 changed"
    cells.nth(10).get_by_role("button", name="bar; dot").click()
    cells.nth(0).get_by_role("button", name="Undo").click()
    assert progress() == "10 of 11 settled, 9 changed"

    page.goto(write_page(tmp_path / "other")[0])
    assert progress() == "0 of 11 settled, 0 changed"
    page.goto(write_page(tmp_path / "shop", last="blue")[0])
    assert progress() == "0 of 11 settled, 0 changed"
    page.goto(write_page(tmp_path / "shop")[0])
    page.reload()
    assert progress() == "10 of 11 settled, 9 changed"
    press("1", *["ArrowDown"] * 9, "ArrowUp", "b")

    with page.expect_download() as saving:
        page.click("#save")
    saving.value.save_as(saved := tmp_path / saving.value.suggested_filename)
    assert '"\'=1+1"' in saved.read_text(encoding="utf-8")
    assert '"=' not in saved.read_text(encoding="utf-8").replace('""', "")
    for n in range(8):
        records[n]["colour"] = TEXTS[n - 1]
    records[8] |= {"colour": None, "marks": ["dot", "kub1"]}
    records[9]["marks"] = ["bar", "dot"]
    copy = apply_corrections(str(tmp_path / "shop/t.json"), str(saved))
    assert json.loads(copy.read_text()) == records

    page.add_init_script("Storage.prototype.setItem = () => { throw new Error('full'); }")
    page.reload()
    assert page.is_hidden("#unkept")
    press("2")
    assert page.is_visible("#unkept")
    assert "pink" in cells.first.locator("output").inner_text()
