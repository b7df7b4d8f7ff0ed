import numpy as np
import openpyxl
import pytest

from dpmerge import InputError, load_validation

CLEAN = "a,b,label\n0.5,-1.25,1\n2,1500.5,0\n"


def check(data):
    assert data.x.tolist() == [[0.5, -1.25], [2, 1500.5]]
    assert data.labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r").encode(),
        b"A;B;Label\r\n0,5;-1,25;1\r\n2;1.500,5;0\r\n;;\r\n",
        b'a,b,label\n"0,5","-1,25",1\n2,"1500,5",0\n',
        b"Held-out set, May\n\na, b, LABEL ,\n\n0.5, -1.25, 1,\n2, 1500.5, 0,\n",
        b"a,b,label\n(kg),(EUR),\n0.5,(1.25),1\n2,1500.5,0\n",
        b"a,b,label\n0.5,1.25-,1\n2,1500.5,0\n",
        b",target,a,b,site\n0,True,0.5,-1.25,Oslo\n1,False,2,1500.5,K\xf6ln\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "v.csv").write_bytes(content)
    check(load_validation(tmp_path / "v.csv"))


def test_excel_npz_and_a_chosen_label(tmp_path):
    book = openpyxl.Workbook()
    for cells in (["Title"], ["Sick", "a", "b"], [1, 0.5, -1.25], [], [0, 2, 1500.5]):
        book.active.append(cells)
    book.save(tmp_path / "v.xlsx")
    check(load_validation(tmp_path / "v.xlsx", label="sick"))
    np.savez(tmp_path / "v.npz", X=[[0.5, -1.25], [2, 1500.5]], Y=[[0, 1], [1, 0]])
    check(load_validation(tmp_path / "v.npz"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a,b,c\n1,2,3\n", "no single column is named 'label'"),
        ("a,b,label\n1,2,0\n1,,0\n", "example 2, column 'b' is empty"),
        ("a,b,label\n1,2,0\n3,2,1\nx,2,0\n", "example 3, column 'a' holds 'x'"),
        ("a,b,label\n1,2,0\n1,2,\n", "example 2, column 'label' is empty"),
        ("a,b,label\n1,5,2,5,0\n", "more cells than the header"),
        ("a,b,c,label\n1,2,3,\n", "column 'label' is empty"),
        ("a,b,label\n", "no row under the header"),
        ("", "found no table"),
    ],
)
def test_a_bad_table_is_named_with_its_fault(tmp_path, content, words):
    (tmp_path / "v.csv").write_text(content)
    with pytest.raises(InputError, match=f"v.csv: .*{words}"):
        load_validation(tmp_path / "v.csv")
