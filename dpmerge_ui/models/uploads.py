"""The Models page's upload boxes."""

import streamlit as st

from dpmerge_core.common.display import listing
from dpmerge_core.common.errors import InputError
from dpmerge_core.reading.validation.table import NoLabelColumn
from dpmerge_core.workspace import copying, intake
from dpmerge_core.workspace.store import OWN, Workspace
from dpmerge_ui.shell import state, words
from dpmerge_ui.shell.state import Loaded


def _key(name: str) -> str:
    """A new key empties the box, once its files are safe in the workspace."""
    return f"{name}:{st.session_state.get('upload_round', 0)}"


def _finish(report: intake.Report) -> None:
    st.session_state["report"] = report
    st.session_state["upload_round"] = st.session_state.get("upload_round", 0) + 1
    st.rerun()


def model_uploader(space: Workspace) -> None:
    folder = st.session_state.get("whole_folder", False)
    files = st.file_uploader(
        "**Checkpoints**, with a runs table or sidecars",
        accept_multiple_files="directory" if folder else True,
        key=_key(f"models:{folder}"),
        help="A `state_dict`, Opacus's `save_checkpoint` file or safetensors. Add "
        "`runs.csv` (one row "
        "a model) or `model.json` beside `model.pt`, or type the metadata below. A zip of it all "
        "works too. Nothing in these files is run as code.",
    )
    st.toggle("Choose a whole folder", key="whole_folder")
    if files:
        with st.spinner("Checking the files…"):
            report = intake.add_files(space, [(file.name, file) for file in files])
        _finish(report)


def validation_uploader(space: Workspace) -> None:
    file = st.file_uploader(
        "**Validation data**, to measure accuracy",
        key=_key("validation"),
        help="A table (CSV, Excel, Parquet) with a `label` column, `.npz` or `.pt` with `x` and "
        "`y`, or a zip with a folder of images for each class. Give a table's inputs as the model "
        "takes them: the same columns and order as in training.",
    )
    if file:
        try:
            with (
                st.spinner("Reading the data…"),
                intake.staged(space, [(file.name, file)]) as stage,
            ):
                earlier = space.state.validation_file
                copying.set_validation(space, next(p for p in stage.rglob("*") if p.is_file()))
            note = f"This replaced the earlier {earlier}. Undo reverses it."
            report = intake.Report(added=[file.name], notes=[note] * bool(earlier))
        except InputError as error:
            report = intake.Report(errors=[str(error)])
        _finish(report)


def last_report() -> None:
    if report := st.session_state.pop("report", None):
        if report.added:
            st.success(words.plain(" ".join([f"Added {listing(report.added)}.", *report.notes])))
        words.fail(report.errors)


def validation_details(space: Workspace, loaded: Loaded) -> None:
    data, error = loaded.data, loaded.validation_error
    if space.state.source != OWN or space.state.validation_file is None:
        return
    columns = error.columns if isinstance(error, NoLabelColumn) else []
    if data:
        unused = f" Not inputs: {listing(data.others)}." if data.others else ""
        what = "images" if data.images else f"examples of {data.x[0].size:,} inputs"
        st.caption(words.plain(f"{data.file.name}: {len(data.x):,} {what}.{unused}"))
        columns = [data.label_column, *data.others, *data.features] if data.label_column else []
    elif space.state.validation_label and not columns:
        columns = [space.state.validation_label]
    with st.container(horizontal=True, vertical_alignment="bottom"):
        if columns:
            st.selectbox(
                "Label column", columns, index=None, width=220,
                **state.bound("label", data.label_column if data else space.state.validation_label,
                              lambda s, new: setattr(s.state, "validation_label", new)),
            )  # fmt: skip
        st.checkbox(
            "This data is public",
            help="No ε here protects the validation data. If it is private, accuracies "
            "and the weights "
            "that you choose by them reveal something about it, and the record says so.",
            **state.bound(
                "public",
                space.state.validation_public,
                lambda s, new: setattr(s.state, "validation_public", new),
            ),
        )
