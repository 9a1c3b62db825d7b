"""Workbooks, and what `data` says about labels."""

import datetime

import openpyxl
import pandas
import pytest
import tiny
import xlwt

import sapwood

CELLS = [["Question", "Answer"], ["oak", 3], ["ash", 0.1 + 0.2], ["elm", "007"], ["fir", True]]
CELLS += [["yew", datetime.date(2024, 2, 1)]]


def save(file, **sheets):
    if file.suffix == ".xls":
        book, style = xlwt.Workbook(), {datetime.date: xlwt.easyxf(num_format_str="DD/MM/YY")}
        for name, rows in sheets.items():
            sheet = book.add_sheet(name)
            for place, cell in (((y, x), cell) for y, row in enumerate(rows) for x, cell in enumerate(row)):
                sheet.write(*place, cell, style.get(type(cell), xlwt.Style.default_style))
        book.save(file)
        return file
    with pandas.ExcelWriter(str(file)) as writer:
        for name, rows in sheets.items():
            pandas.DataFrame(rows, dtype=object).to_excel(writer, sheet_name=name, header=False, index=False)
    return file


def answers(job, source, *settings):
    shown = sapwood.data(job, {"data.train": source}, *settings, show=9)["shown"]
    return {one["line"]: one["targets"][0].removesuffix("<|im_end|>") for one in shown}


@pytest.mark.parametrize("suffix", [".xlsx", ".xls", ".ods"])
def test_cells_are_read_as_they_are_shown_under_their_rows_numbers(job, tmp_path, suffix):
    file = save(tmp_path / f"trees{suffix}", Trees=[[""], ["Trees of 2024"], *CELLS], Notes=[["by", "the office"]])
    assert answers(job, file) == {4: "3", 5: "0.3", 6: "007", 7: "TRUE", 8: "2024-02-01"}


def test_one_of_several_sheets_has_to_be_named(job, tmp_path):
    file = save(tmp_path / "trees.xlsx", Old=CELLS[:2], New=CELLS[:1] + CELLS[3:4])
    assert answers(job, file, "data.sheet=old") == {2: "3"}
    assert answers(job, {"path": file, "sheet": "New"}) == answers(job, {"path": file, "name": "New"}) == {2: "007"}
    for settings, words in ([], "several sheets: Old, New"), (["data.sheet=Olde"], "it has Old, New"):
        with pytest.raises(sapwood.Refused, match=words):
            answers(job, file, *settings)
    file.write_bytes(file.read_bytes()[:300])
    with pytest.raises(sapwood.Refused, match="Can't read"):
        answers(job, file)


def test_merged_cells_errors_and_totals_are_seen(job, tmp_path):
    book = openpyxl.load_workbook(file := save(tmp_path / "trees.xlsx", Trees=[*CELLS[:4], ["Total", 10]]))
    book.active.merge_cells("B2:B3")
    book.active["B4"] = "#N/A"
    book.save(file)
    with pytest.raises(sapwood.Refused, match=r"totals\s+line 5"):
        answers(job, file)
    assert answers(job, file, "data.bad_rows=skip") == {2: "3", 3: "3", 4: "#N/A"}


def test_a_folder_with_other_data_leaves_its_workbooks_out(job, tmp_path):
    (folder := tmp_path / "rows").mkdir()
    save(folder / "trees.xlsx", Trees=CELLS[:2])
    assert answers(job, folder) == {2: "3"}
    (folder / "trees.csv").write_text("question,answer\noak,saved\n")
    assert answers(job, folder) == {2: "saved"}


@pytest.mark.parametrize("head", [None, "classify"])
def test_labels_are_counted_and_their_slips_pointed_out(job, tmp_path, capsys, head):
    from sapwood._cli import tables

    rows = [(word, label) for word, label in zip(tiny.WORDS, ["broad leaf", "needle"] * 7, strict=True)]
    rows += [("a", "Broad_Leaf"), ("b", "neddle"), ("c", "#N/A"), ("oak", "needle"), ("d", "1"), ("e", "-1")]
    (file := tmp_path / "trees.csv").write_text("tree,kind\n" + "".join(f"{a},{b}\n" for a, b in rows))
    result = sapwood.data(job, {"data": {"train": file, "prompt": "tree", "response": "kind"}}, head=head)
    labels = result["labels"]
    assert list(labels["counts"].items())[:2] == [("needle", 8), ("broad leaf", 7)]
    assert {one["label"]: one["like"] for one in labels["near_duplicates"]} == {
        "Broad_Leaf": "broad leaf",
        "neddle": "needle",
    }
    assert [one["line"] for one in labels["errors"]] == [18]
    assert [[one["line"] for one in conflict] for conflict in labels["conflicts"]] == [[2, 19]]
    tables.data(result)
    assert capsys.readouterr().out.count("Check: ") == 4
    assert sapwood.data(job)["labels"] is None
