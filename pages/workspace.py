"""Workspace: save everything as one file, open such a file, or delete it all."""

from pathlib import Path

import streamlit as st

from dpmerge_core.common.errors import InputError
from dpmerge_core.team.seats import Right
from dpmerge_core.workspace import intake, packing
from dpmerge_ui.shell import downloads, spool, state, words
from dpmerge_ui.team import access

space = state.workspace()
if not access.may(Right.EDIT):
    st.info("A workspace holds weights and data, so it is for the project's scientists.")
    st.stop()
if done := st.session_state.pop("workspace_done", None):
    st.success(done, icon=":material/check_circle:")
whom = "the project's members" if access.team() else "this browser alone"
st.markdown(
    "Your models, metadata, validation data and settings are kept on the machine that runs "
    f"dpmerge, for {whom}. A refresh or a restart loses nothing."
)
saving, opening, deleting = st.columns(3, border=True)

with saving:
    st.subheader("Save", anchor=False)
    st.markdown(
        "One file with all of it, to keep or to hand to a colleague. It holds **every model and "
        "any seeds**, so treat it like the training data."
    )

    def pack(path: Path) -> None:
        (latest := space.reopened()).save()
        packing.pack(latest, path)

    downloads.button("Save the workspace", space.folder / f"workspace{packing.SUFFIX}", pack)

with opening:
    st.subheader("Open", anchor=False)
    st.markdown("A saved workspace **replaces** what is here now. Save that first if you need it.")
    file = st.file_uploader(
        "A saved workspace",
        key=f"saved:{st.session_state.get('opened', 0)}",
        label_visibility="collapsed",
    )
    if st.button("Open it", disabled=file is None) and file:
        try:
            with intake.staged(space, [spool.opened(file)]) as stage:
                packing.unpack(space, next(path for path in stage.rglob("*") if path.is_file()))
        except InputError as error:
            words.fail([str(error)])
        else:
            opened = st.session_state.get("opened", 0) + 1
            state.forget()
            st.session_state.update(opened=opened, workspace_done="The workspace is open.")
            spool.discard(file)
            st.rerun()

with deleting:
    st.subheader("Delete", anchor=False)
    st.markdown(
        "Removes your uploads and settings from this machine, for good. The ledger "
        "stays: it holds hashes, notes and training parameters, and no weights or data."
    )
    with st.popover(
        "Delete my uploads", icon=":material/delete:", disabled=not access.may(Right.MANAGE)
    ):
        if st.button("Yes, delete them", type="primary"):
            space.delete()
            state.forget()
            st.session_state["workspace_done"] = "Your uploads and settings are deleted."
            st.rerun()
