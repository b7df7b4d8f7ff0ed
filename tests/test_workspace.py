import io
import shutil

import pytest
from helpers import save

from dpmerge import InputError
from dpmerge_core.workspace import intake, weights
from dpmerge_core.workspace.store import Workspace


def upload(space, *files):
    pairs = [(f.name, f.read_bytes()) if hasattr(f, "name") else f for f in files]
    return intake.add_files(
        space, [(n, io.BytesIO(b.encode() if isinstance(b, str) else b)) for n, b in pairs]
    )


@pytest.fixture
def space(trio):
    space = Workspace("one")
    assert not upload(space, *trio.iterdir()).errors
    return space


def names(space):
    return Workspace(space.folder.name).draft().portfolio.names


@pytest.mark.parametrize("table_first", [True, False])
def test_files_find_their_rows_in_either_order(trio, table_first):
    space = Workspace("one")
    table = ("sweep.csv", "name,file,sampling\nA,C:\\runs\\STRICT.pt,shuffle\nloose,,shuffle\n")
    batches = [[table], [trio / "strict.pt", trio / "loose.pt"]]
    for batch in batches if table_first else batches[::-1]:
        assert not upload(space, *batch).errors
    found = [(m.name, m.file.name, m.run.shuffled) for m in space.draft().portfolio.models]
    assert found == [("A", "strict.pt", True), ("loose", "loose.pt", True)]


@pytest.mark.parametrize(
    "bad",
    [
        ("x.pt", "not a model"),
        ("strict.pt", "cut"),
        ("runs.csv", ""),
        ("strict.json", "{"),
        ("a.zip", "PK"),
        ("validation.csv", "a,label\n1,\n2,1\n"),
        ("notes.pdf", "%PDF"),
    ],
)
def test_a_bad_upload_is_named_and_loses_nothing(space, bad):
    (error,) = upload(space, bad).errors
    assert bad[0] in error
    assert names(space) == ("strict", "middle", "loose")
    assert len(Workspace("one").validation().x) == 397


def test_checkpoints_are_held_back_with_their_unreadable_metadata(trio):
    space = Workspace("one")
    assert (
        "Nothing from this upload"
        in upload(space, trio / "loose.pt", ("runs.csv", "???")).errors[0]
    )
    assert names(space) == ()


def test_a_model_without_metadata_is_asked_for_and_blocks_all_in(space, tmp_path):
    save(tmp_path / "bare.pt")
    upload(space, tmp_path / "bare.pt")
    draft = space.draft()
    assert "needs noise_multiplier" in draft.problems["bare"]
    assert draft.portfolio.left_out == ("bare",)
    upload(space, ("bare.json", '{"sigma": 1, "q": 0.1, "steps": 5}'))
    assert names(space) == ("strict", "middle", "loose", "bare")


def test_files_of_one_name_do_not_overwrite_each_other(trio):
    space = Workspace("one")
    for name in ("strict", "loose", "strict"):
        upload(space, ("model.pt", (trio / f"{name}.pt").read_bytes()))
    assert names(space) == ("model", "model (2)")


def test_undo_brings_back_a_replaced_row(space):
    upload(space, ("runs.csv", "name,file,sigma\nstrict,strict.pt,-1\n"))
    assert names(space) == ("middle", "loose")
    space.undo()
    assert names(space) == ("strict", "middle", "loose")


def test_an_uploaded_table_names_no_file_outside(trio, home):
    shutil.copy(trio / "loose.pt", home / "outside.pt")
    space = Workspace("one")
    upload(space, ("runs.csv", f"name,file\na,../../../outside.pt\nb,{home / 'outside.pt'}\n"))
    assert all("is not among the files" in space.draft().problems[name] for name in "ab")


def test_a_newer_format_is_refused_and_left_alone(space):
    newer = space.state_file.read_text().replace('"format_version": 1', '"format_version": 2')
    space.state_file.write_text(newer)
    with pytest.raises(InputError, match="newer dpmerge"):
        Workspace("one")


def test_sliders_stay_on_the_simplex():
    assert weights.moved({"a": 0.5, "b": 0.375, "c": 0.125}, "a", 0.2) == pytest.approx(
        {"a": 0.2, "b": 0.6, "c": 0.2}
    )
    assert weights.moved({"a": 1.0, "b": 0.0}, "a", 0.75) == {"a": 0.75, "b": 0.25}
    assert weights.ticked({"a": 1.0}, "b", True) == {"a": 0.5, "b": 0.5}
    assert weights.ticked({"a": 1.0, "b": 0.0}, "a", False) == {"b": 1.0}
