import csv
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

import votesack
from votesack import VotesackError

COLUMNS = {"name": ["a", "b"], "cost": [1.5, 1200], "accuracy": [0.811, 0.9]}
PAIR = {"name": ["a", "b"]}


def contents(source):
    pool = votesack.read_pool(source)
    return {"name": list(pool.names), "cost": pool.cost.tolist(), "accuracy": pool.accuracy.tolist()}


def labels(pool):
    text = np.array([*pool.votes.labels, None])
    return text[pool.votes.truth].tolist(), text[pool.votes.codes].tolist()


@pytest.mark.parametrize(
    "text",
    [
        "name,cost,accuracy\na,1.5,0.811\nb,1200,0.9",
        "\ufeffName;COST; Accuracy \r\na;1,5;0,811\r\nb;1200;0,9\r\n",
        "accuracy\tname\tcost\r81.1%\ta\t1.5\r90 %\tb\t1.2e3\r",
        "name|cost|accuracy|\na|1.5|81.1|\n\n|||\nb|1 200|90|\n",
        'Our models, May\nName,Sam\n\nname, cost, accuracy\n"a", "1.5", 0.811 \nb,"1,200",90%\n',
        "name,cost,accuracy\na,1.5,0.811\n\ufeffname,cost,accuracy\nb,1200,0.9",
        "sep=;\n;name;cost;accuracy\n;a;1,50 €;81,1%\n;b;1.200,00 €;90%\n",
        'name,cost,accuracy,note\na,$1.5,.811,"two\nlines"\nb,$1200,.9,\n',
    ],
)
def test_members_as_people_save_them(write, text):
    assert contents(write(text)) == COLUMNS


def test_frames_and_parquet(tmp_path):
    pl.DataFrame(COLUMNS, strict=False).write_parquet(tmp_path / "[m].parquet")
    narrow = pd.DataFrame(COLUMNS).astype({"accuracy": "float32"})
    for source in (
        narrow,
        narrow.set_index("name"),
        pl.DataFrame(COLUMNS, strict=False),
        tmp_path / "[m].parquet",
    ):
        assert contents(source) == COLUMNS


def workbook(path, sheets):
    with xlsxwriter.Workbook(path) as book:
        for cells in sheets:
            sheet = book.add_worksheet()
            for corner, row in cells.items():
                sheet.write_row(corner, row)
    return path


SHEET = {
    "B1": ["Models"],
    "B3": ["Name", "Cost", "Accuracy"],
    "B4": ["a", 1.5, 0.811],
    "B6": ["b", "1200", 0.9],
}


def test_a_workbook_with_a_cover_sheet_and_a_title(tmp_path):
    assert contents(workbook(tmp_path / "m.xlsx", [{"A1": ["Read me"]}, SHEET])) == COLUMNS


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ([SHEET, SHEET], "'Sheet1', 'Sheet2' each hold"),
        ([{**SHEET, "B7": ["c", -1, 0.5]}], "sheet 'Sheet1', row 7, column 'Cost': '-1' is negative"),
        ([{**SHEET, "XFD1048576": [1]}], "limit of 20,000,000 cells"),
        ([{}], "empty"),
    ],
)
def test_a_faulty_workbook(tmp_path, sheets, message):
    with pytest.raises(VotesackError, match=message):
        votesack.read_pool(workbook(tmp_path / "m.xlsx", sheets))


def test_a_formula_error_is_not_read_as_an_abstention(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "v.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row("A1", ["truth", "a", "b"])
        sheet.write_row("A2", ["x", "x"])
        sheet.write_formula("C2", "=NA()", None, "#N/A")
    with pytest.raises(VotesackError, match="row 2, column C"):
        votesack.read_pool(PAIR, tmp_path / "v.xlsx")


def test_a_workbook_that_unpacks_too_large(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(257 * 2**20))
    with pytest.raises(VotesackError, match="bytes in an unpacked workbook"):
        votesack.read_pool(tmp_path / "m.xlsx")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,1,0.5\na,1,0.5", "row 3, column 'name': 'a' repeats the name in row 2"),
        ("a,1,0.5\n\nb,-1,0.5", "row 4, column 'cost': '-1' is negative"),
        ("a,,0.5", "row 2, column 'cost': the cell is empty"),
        ("a,nan,0.5", "row 2, column 'cost': 'nan' is not a number"),
        ("a,1e999,0.5", "is not a number"),
        ("a,5%,0.5", "is a percentage"),
        ("a,$1,0.5\nb,€1,0.5", r"row 3, column 'cost': '€1' is not in \$"),
        ("a,1,0.5\nb,1,1.2", "row 3, column 'accuracy': '1.2' is out of range"),
        ("a,1,120%", "row 2, column 'accuracy': '120%' is out of range"),
        ("a,1,-0.1", "out of range"),
        ("a,1,0.5\nTotal,1,", "row 3, column 'name': 'Total' looks like a totals row"),
        ("a,1,0.5\n,1,0.5", "row 3, column 'name': the cell is empty"),
        ("a,1,5,0,5", "row 2: it has 5 cells but the header has 3"),
        ("a,1", "row 2: it has 2 cells"),
        ('a,"1,200",1', "'1,200' is ambiguous: it could be 1.2 or 1200"),
        ('a,1.200,"0,5"', "'1.200' is ambiguous"),
        ('a,1,"0.5\nb,1,0.5', "row 2: a quote is misplaced or never closed"),
        ("", "no rows below the header"),
    ],
)
def test_a_faulty_members_table(write, rows, message):
    with pytest.raises(VotesackError, match=message):
        votesack.select(write(f"name,cost,accuracy\n{rows}\n"), 5)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("name,Cost (USD),accuracy\na,9,1", "m.csv", "no column 'cost', but there is 'Cost \\(USD\\)'"),
        ("names,accuracy\na,1", "m.csv", "no column 'name'; did you mean 'names'"),
        ("name,cost,cost\na,1,2", "m.csv", "'cost' appears twice"),
        ("name,cost\na,1", "m.csv", "no column 'accuracy'"),
        ("name\né".encode("cp1252"), "m.csv", "not UTF-8"),
        ("name\na".encode("utf-16"), "m.csv", "not UTF-8"),
        ("", "m.csv", "empty"),
        ("name\na", "m.xlsx", "not a readable xlsx"),
        ("name\na", "m.parquet", "not a readable Parquet"),
    ],
)
def test_a_faulty_file(write, content, name, message):
    with pytest.raises(VotesackError, match=message):
        votesack.select(write(content, name), 5)


def test_labels_are_text(write):
    pool = votesack.read_pool(PAIR, write("Run 7\nid;B;Truth;A\n1;NA; None ;01\n\n2;;1;1.0\n3;x;X;1.50\n"))
    assert labels(pool) == (["None", "1", "X"], [["01", "1", "1.50"], ["NA", None, "x"]])


@pytest.mark.parametrize(
    "frame", [pd.DataFrame, lambda columns: pd.DataFrame(columns).convert_dtypes(), pl.DataFrame, dict]
)
def test_a_frame_s_missing_values_abstain(frame):
    pool = votesack.read_pool(PAIR, frame({"truth": [1, 2], "a": [1.0, None], "b": [None, "2"]}))
    assert labels(pool) == (["1", "2"], [["1", None], [None, "2"]])


def test_votes_win_over_the_accuracy_column():
    votes = {"truth": [1, 1, 2, 2], "a": [1, 1, 1, 2], "b": [1, 0, 0, 0]}
    pool = votesack.read_pool({**PAIR, "accuracy": ["?", 1]}, votes)
    assert pool.accuracy.tolist() == [0.75, 0.25]
    assert pool.take(np.array([0, 2])).accuracy.tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("truth,a,bb\n1,1,1", "no column for the member 'b'; did you mean 'bb'"),
        ("label,a,b\n1,1,1", "no column 'truth'"),
        ("task,worker,answer\n1,a,1", "no column 'label'"),
        ("Truth X,Truth Y\n1,1", "no column 'a_x'"),
        ("truth.x,truth.y\n1,1", "no column 'truth_x'; did you mean 'truth.x'"),
        ("truth,a,b\n1,1,1\n,1,1", "row 3, column 'truth': the cell is empty"),
        ("truth,a,b\n1,1,1\nTotal,1,1", "row 3: 'Total' looks like a totals row"),
        ('truth\ta\tb\nx\t"x\tx\ny\ty\ty\nz\tz"\tz', "row 2: a quote joins it with the rows up to 4"),
        ("truth,a,b\n1,1,1\n1,1", "row 3: it has 2 cells"),
    ],
)
def test_a_faulty_votes_table(write, text, message):
    with pytest.raises(VotesackError, match=message):
        votesack.read_pool(PAIR, write(text))


def test_a_member_that_spells_labels_its_own_way_is_pointed_out(caplog):
    votesack.read_pool(PAIR, {"truth": ["yes", "no"], "a": ["yes", "yes"], "b": ["Yes", "No"]})
    assert "no answer of 'b' occurs" in caplog.text
    assert "'Yes' and 'yes' count as different labels" in caplog.text


def test_joined_files_and_answers_of_several_lines(write):
    pool = votesack.read_pool(PAIR, write('truth\ta\tb\nx\t"x\ny"\tx\ntruth\ta\tb\ny\ta\tb'))
    assert labels(pool) == (["x", "y"], [["x\ny", "a"], ["x", "b"]])


@pytest.mark.parametrize("name", ["Total (2 models)", "TOTAL cost", "Average", "Sum:"])
def test_a_summary_row_is_no_member(name):
    with pytest.raises(VotesackError, match=r"row 3.*looks like a totals row"):
        votesack.read_pool({"name": ["TotalNet", "sum-product", name]})


def test_a_point_among_semicolons_needs_evidence(write):
    assert votesack.read_pool(write("name;cost;accuracy\na;1.200;0.9")).cost.tolist() == [1.2]
    with pytest.raises(VotesackError, match=r"could be 1\.2 or 1200"):
        votesack.read_pool(write("name;cost;accuracy\na;1.200;90%\nb;900;70%"))


def test_a_no_break_space_is_a_space():
    assert votesack.read_pool({"name": ["big\xa0model"]}).names == ("big model",)


LONG = "Worker,Task,Label\nb,t1,x\na,t2,y\na,t1,z\nstranger,t1,x\na,t1,z\nb,t3,x\n"


def test_long_form_with_a_truth_table(write, caplog):
    pool = votesack.read_pool(PAIR, write(LONG), {"task": ["t2", "t1"], "truth": ["y", "x"]})
    assert labels(pool) == (["x", "y"], [["z", "y"], ["x", None]])
    assert "left out 1 tasks without a truth" in caplog.text


def test_a_worker_s_last_answer_to_a_task_is_taken(write):
    pool = votesack.read_pool(PAIR, write(LONG + "a,t1,x\na,t1,\n"), {"task": ["t1"], "truth": ["x"]})
    assert labels(pool) == (["x"], [["x"], ["x"]])
    assert "3 rows repeat a worker's task" in pool.notes[0]


def test_long_form_with_a_truth_column():
    votes = {"task": [1, 1, 2], "worker": ["a", "b", "b"], "label": [0, 1, 1], "truth": [0, None, 1]}
    assert labels(votesack.read_pool(PAIR, votes)) == (["0", "1"], [["0", None], ["1", "1"]])


@pytest.mark.parametrize(
    ("text", "truth", "message"),
    [
        (LONG, None, "need a column 'truth', or a table of them"),
        (LONG + ",t1,x\n", ["x"], "row 8: the worker is empty"),
        (LONG.replace("\nb,", "\nB,"), ["x"], "no row for the member 'b'"),
        (LONG, ["x", "y"], "row 2: the task 't1' has another truth"),
    ],
)
def test_a_faulty_long_form(write, text, truth, message):
    with pytest.raises(VotesackError, match=message):
        votesack.read_pool(PAIR, write(text), truth and {"task": ["t1"] * len(truth), "truth": truth})


def test_only_the_used_sheet_and_its_values_matter(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "m.xlsx") as book:
        book.add_worksheet().write_formula("A1", "=1/0", None, "#DIV/0!")
        sheet = book.add_worksheet()
        for corner, row in SHEET.items():
            sheet.write_row(corner, row)
        sheet.write_blank("XFD100000", None, book.add_format({"bg_color": "yellow"}))
    assert contents(tmp_path / "m.xlsx") == COLUMNS


def test_a_formula_without_a_stored_value_is_named(tmp_path):
    pd.DataFrame({"truth": ["x"], "a": ["=A2"], "b": ["x"]}).to_excel(
        tmp_path / "v.xlsx", engine="openpyxl", index=False
    )
    with pytest.raises(VotesackError, match="row 2, column B: its formula has no stored value"):
        votesack.read_pool(PAIR, tmp_path / "v.xlsx")


@pytest.mark.parametrize(
    ("row", "note"),
    [("(label),(text),(text)", "units"), ("#N/A,x,x", "'#N/A', a spreadsheet's error, is the truth of 1")],
)
def test_a_row_that_is_no_example_is_noted(write, row, note):
    votes = write(f"truth,a,b\n{row}\n" + "x,x,y\ny,y,y\n" * 3)
    assert any(note in said for said in votesack.select(PAIR, votes=votes).notes)


def test_spaces_after_a_quote_and_long_cells_change_no_global(write):
    limit, long = csv.field_size_limit(), "z" * 200_000
    pool = votesack.read_pool(PAIR, write(f'truth,a,b\n"y" ,"p"" ,\nq"  ,"y" \n{long},5" disk,"x"\n'))
    assert labels(pool) == (["y", long], [['p" ,\nq', '5" disk'], ["y", "x"]])
    assert csv.field_size_limit() == limit == 131072
    with pytest.raises(VotesackError, match="row 2: a quote is misplaced"):
        votesack.read_pool(PAIR, write('truth,a,b\nx,"x,x\ny,"y,y\n'))


@pytest.mark.parametrize("oddity", ["", '"q,r",x,y\n', "truth,a,b\n", ",,\n", "é,a longer label,x\n"])
def test_a_long_file_reads_the_same_where_it_stops_being_plain(write, oddity):
    rows = [
        (f"{row % 7}", f" {row % 300}", "" if row % 5 else "a longer label" * (row > 29_000))
        for row in range(30_000)
    ]
    text = "truth,a,b\n" + "".join(f"{','.join(row)}\n" for row in rows) + oddity + "1,2,3"
    frame = pd.read_csv(write(text), dtype=str, keep_default_na=False)
    quick, typed = (votesack.read_pool(PAIR, source) for source in (write(text), frame))
    assert (quick.votes.labels, labels(quick)) == (typed.votes.labels, labels(typed))
    with pytest.raises(VotesackError, match="row 30002: it has 2 cells"):
        votesack.read_pool(PAIR, write(text.removesuffix(oddity + "1,2,3") + "1,2"))


@given(st.data(), st.sampled_from([(1, 1), (0, 2), (0, 3), (0, 9)]), st.sampled_from(["\n", "\r\n", "\r"]))
def test_short_cells_read_like_quoted_ones(tmp_path, data, lengths, ending):
    cell = st.text("ab1 ", min_size=lengths[0], max_size=lengths[1])
    truth = st.text("ab1", min_size=1, max_size=lengths[1])
    rows = [("x", "truth", "y"), *data.draw(st.lists(st.tuples(cell, truth, cell), min_size=1, max_size=8))]
    found = []
    for form in ("{},{},{}", '"{}","{}","{}"'):
        (tmp_path / "votes.csv").write_bytes(ending.join(form.format(*row) for row in rows).encode())
        votes = votesack.read_pool({"name": ["y", "x"]}, tmp_path / "votes.csv").votes
        found.append((votes.labels, votes.truth.tolist(), votes.codes.tolist()))
    assert found[0] == found[1]


def test_a_totals_row_without_a_truth_is_named_as_such(write):
    with pytest.raises(votesack.VotesackError, match="row 4: 'Total' looks like a totals row"):
        votesack.read_pool({"name": ["a"]}, write("id,truth,a\n1,x,x\n2,y,x\nTotal,,2\n"))


def test_a_long_table_that_leaves_no_example_is_refused(write):
    with pytest.raises(VotesackError, match="no rows below the header"):
        votesack.read_pool({"name": ["a"]}, write("task,worker,label\n"), infer_truth=True)
    only_the_unknown_has_weight = write("task,worker,label,truth,w\n1,a,x,x,0\n2,a,x,,1\n")
    with pytest.raises(VotesackError, match="no example has weight"):
        votesack.read_pool({"name": ["a"]}, only_the_unknown_has_weight, weights="w")


def test_a_long_table_without_rows_is_named_in_the_error(write):
    with pytest.raises(VotesackError, match=r"long\.csv: there is no row that names a worker"):
        votesack.read_pool(votes=write("task,worker,label,truth\n", "long.csv"))
