"""One person decides, with no server for a team."""

import json

import pytest
from browsing import expect, go, settle, upload, visitor
from helpers import save, write_table

pytestmark = pytest.mark.slow


def decide(page, decision):
    page.get_by_role("radio", name=decision, exact=True).click()
    settle(page)
    page.get_by_label("Signed off by").fill("The board")
    page.get_by_role("button", name="Record the decision").click()  # with no Enter
    expect(page.get_by_text(f"The decision is '{decision}', by The board").first).to_be_visible()


def test_a_refusal_stops_the_export_and_loaded_answers_reopen_an_approval(url, tmp_path):
    # Weights of its own, since the refusal stays in the ledger that the other tests share.
    save(tmp_path / "only.pt", seed=8642)
    row = {"name": "decided on", "file": "only.pt", "sampling": "poisson", "dataset": "board"}
    write_table(tmp_path / "runs.csv", [row | {"sigma": 5, "sample_rate": 0.01, "steps": 10}])
    with visitor(url, "/models") as page:
        upload(page, [tmp_path / "only.pt", tmp_path / "runs.csv"])
        expect(page.get_by_text("10 steps").first).to_be_visible()
        go(page, "Report")
        page.get_by_label("Controller", exact=True).fill("The trust")
        page.get_by_role("tab", name="Sign-off").click()
        settle(page)
        decide(page, "Do not release")
        go(page, "Export")
        expect(page.get_by_text("Only a new decision lets it be exported")).to_be_visible()
        expect(page.get_by_role("button", name="Export")).to_have_count(0)

        page.get_by_role("link", name="Go to the sign-off").click()
        page.get_by_text("Decide again").click()
        decide(page, "Release")
        with page.expect_download() as event:
            page.get_by_role("button", name="Answers as JSON").click()
        answers = json.loads(event.value.path().read_text())
        assert answers["answers"]["controller"] == "The trust"
        answers["answers"]["controller"] = "Another trust"
        (tmp_path / "answers.json").write_text(json.dumps(answers))
        page.get_by_role("button", name="Load answers").click()
        upload(page, tmp_path / "answers.json")
        expect(page.get_by_text("The decision is open again")).to_contain_text("Controller")
        page.keyboard.press("Escape")
        page.get_by_role("button", name="Undo the loading").click()
        expect(page.get_by_text("The decision is 'Release'").first).to_be_visible()
