"""Each kind of column is understood, and new rows are read as the training rows were."""

import sys

import numpy as np
import pandas as pd
import pytest
import torch

import gsl_models as gm
from gsl_models.tables.columns import encode, read_column
from gsl_models.tables.dates import read_dates
from gsl_models.tables.labels import read_labels
from gsl_models.tables.numbers import read_numbers
from gsl_models.tables.reading import read_table

from . import samples

SCATTERED = np.random.default_rng(0).choice(np.arange(10_000, 99_999), 40, replace=False)
DAYS = pd.date_range("2023-12-20", periods=40)


def column(cells, name="a", **options):
    return read_table({name: list(cells)}, [], **options)


def encoded(cells, new=None, name="a", **options):
    """The features of `new`, by default `cells`, under what was learned from `cells`."""
    table = column(cells, name, **options)
    return encode(table if new is None else column(new, name), [read_column(table, name)[0]])


@pytest.mark.parametrize(
    ("name", "cells", "reading"),
    [
        ("year", range(1980, 2020), "number"),
        ("when", range(1980, 2020), "number"),
        ("age", range(18, 58), "number"),
        ("income", SCATTERED, "number"),
        ("acid", SCATTERED, "number"),
        ("n", range(501, 541), "not used, as it only names rows"),
        ("n", np.random.default_rng(0).permutation(40), "not used, as it only names rows"),
        ("customer_id", SCATTERED, "not used, as it only names rows"),
        ("InvoiceNo", SCATTERED, "not used, as it only names rows"),
        ("order", [f"ORD-{n}" for n in SCATTERED], "not used, as its values seldom repeat"),
        ("StoreID", [7, 12, 31, 44] * 10, "code"),
        ("area", ["01001", "90009", "45001"] * 10, "code"),
        ("ticket", [f"Q/{n}" if n % 4 == 0 else str(n) for n in SCATTERED], "free text"),
        ("seat", ["12A", "14C", "3F", "12C"] * 10, "category"),
        ("class", ["1st", "2nd", "3rd", "3rd"] * 10, "category"),
        ("children", ["0", "1", "2", "3+"] * 10, "category"),
        ("version", ["1.2.10", "1.3.11"] * 10, "category"),
        ("mass", [f"{n / 100} kg" for n in SCATTERED], "number in kg"),
        ("stay", ["1 day", "2 days", "5 Days"], "number in day"),
        ("power", ["90 bhp", "120bhp", "75 bhp"], "number in bhp"),
        ("level", [0.5, 1.2, -999, 0.8], "number, -999 means missing"),
        ("half", np.arange(9, dtype=np.float16) / 4, "number"),
        ("price", [5, 250, 999, 700], "number"),
        ("day", DAYS, "date, weekday"),
        ("day", pd.date_range("2020", periods=40, freq="MS"), "date, season"),
        ("day", pd.date_range("2020", periods=60, freq="h"), "date, time of day"),
        ("day", ["NA", ""], "not used, as it is empty"),
    ],
)
def test_what_a_column_is_taken_for(name, cells, reading):
    assert read_column(column(cells, name), name)[1] == reading


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        *[("(1.5)", -1.5), ("1.5-", -1.5), ("($1,200.50)", -1200.5), ("$(3)", -3), ("−2", -2)],
        *[("-€4", -4), ("4 EUR", 4), ("#DIV/0!", np.nan), ("#VALUE!", np.nan), ("-", np.nan)],
    ],
)
def test_numbers_from_accounts_and_spreadsheets(cell, value):
    np.testing.assert_equal(read_numbers(column(["0.5", cell]), "a")[0], [0.5, value])


@pytest.mark.parametrize(
    "cells", [["2 kg", "3 kg", "500 g"], ["$2", "$3", "€3"], ["2%", "3%", "0.5"], ["2", "3", "4kg"]]
)
def test_mixed_units_are_refused(cells):
    with pytest.raises(ValueError, match=r"row 2, column 'a': .* mixes units"):
        encoded(cells)


@pytest.mark.parametrize(
    ("form", "new"), [("{}%", "12"), ("{}%", 12), ("${}", "€12"), ("{} kg", "12 lb"), ("{}", "12%")]
)
def test_new_rows_in_another_unit_are_refused(form, new):
    with pytest.raises(ValueError, match="mixes units"):
        encoded(map(form.format, (12, 15, 75)), [new])


@pytest.mark.parametrize("form", ["${}", "{} kg"])
def test_a_bare_number_takes_the_unit_of_training(form):
    cells = [form.format(number) for number in (12, 15, 75)]
    assert encoded(cells, ["12"]) == encoded(cells)[0]


def test_new_rows_keep_the_decimal_mark_and_the_order_of_dates():
    assert (
        encoded(["1.200,5", "1.200", "30,5"], ["1.200"]) == encoded(["1200.5", "1200", "30.5"])[1]
    )
    cells = ["01/02/2024", "02/01/2024", "25/01/2024"]
    assert (encoded(cells, cells[:1]) == encoded(cells)[0]).all()


def test_a_sentinel_is_missing_in_old_and_new_rows():
    assert (encoded([0.5, 1.2, -999, 0.8]) == encoded([0.5, 1.2, np.nan, 0.8])).all()
    assert encoded([0.5, 1.2, 0.8], [-9999]) == encoded([0.5, 1.2, 0.8], [np.nan])


def test_a_code_is_found_after_a_spreadsheet_dropped_its_zeros():
    cells = ["01001", "90009"] * 3
    assert (encoded(cells, [1001, 90009]) == encoded(cells)[:2]).all()


SPELLINGS = (
    "%Y/%m/%d|%Y%m%d|%Y.%m.%d|%d/%m/%Y|%m/%d/%Y|%d.%m.%Y|%d-%m-%Y|%m/%d/%y|%d.%m.%y|%d %b %Y"
    "|%d-%b-%y|%B %d, %Y|%A, %d %B %Y|%Y-%m-%dT00:00:00Z|%Y-%m-%d 02:00+02:00|%m/%d/%Y 12:00 AM"
)


@pytest.mark.parametrize(
    "cells",
    [*map(DAYS.strftime, SPELLINGS.split("|")), DAYS, DAYS.date, range(45280, 45320)],
    ids=lambda cells: str(cells[0]),
)
def test_dates_are_alike_in_every_spelling(cells):
    expected = encoded(DAYS.strftime("%Y-%m-%d"), name="day")
    assert (np.diff(expected[:, 0]) > 0).all()
    assert (encoded(cells, name="day") == expected).all()
    assert (encoded(DAYS, cells, name="day") == expected).all()


def test_new_dates_lie_before_and_after_the_old_ones():
    old, new = encoded(DAYS)[:, 0], encoded(DAYS, ["2023-12-01", "1 March 2024"])[:, 0]
    assert new[0] < old.min() < old.max() < new[1]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024", "03/02/2024"], "day and month cannot be told apart.*--dates day-first or"),
        (["24-01-13", "24-01-14"], "--dates day-first or year-first"),
        (["13/02/2024", "02/13/2024"], "row 1, column 'a': '02/13/2024' is not a day-first date"),
        (["2024-02-28", "2024-02-30"], "'2024-02-30' is not a valid date"),
        (["2024-02-28"] * 5 + ["soon"], "'soon' is not a valid date"),
    ],
)
def test_unclear_dates_are_refused(cells, message):
    with pytest.raises(ValueError, match=message):
        encoded(cells)


@pytest.mark.parametrize(
    ("order", "date"),
    [("day-first", "2003-02-01"), ("month-first", "2003-01-02"), ("year-first", "2001-02-03")],
)
def test_an_option_settles_the_order(order, date):
    days = read_dates(column(["01-02-03"], dates=order), "a")[0]
    assert days == np.datetime64(date).astype(int)


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (SCATTERED, None),
        (SCATTERED[:16], None),
        ([*range(40_000, 200_000, 5000)] * 4, None),
        ([*range(100_000, 400_000, 50_000)] * 4, None),
        ([*range(18, 80)] * 4, None),
        ([f"${n}" for n in (5, 7, 9, 12, 20)] * 4, None),
        ([*range(3, 9)] * 4, 6),
        ([*range(26)] * 4, 26),
        ([10001, 60601, 94103] * 4, 3),
        (["a", "b", "NA", "#N/A"] * 2, 2),
        ([0, 1, -999] * 2, 2),
        (["1", "2", "other"] * 2, 3),
        (["none", "unknown"] * 2, 2),
        ([f"{n} stars" for n in range(1, 6)] * 4, 5),
    ],
)
def test_regression_or_classification(cells, classes):
    found = read_labels(column(cells), "a", "auto", None)[0].classes
    assert (found and len(found)) == classes


def test_unclear_labels_name_the_option_that_settles_them():
    counts = column(np.repeat(range(30), range(60, 0, -2)))
    with pytest.raises(ValueError, match="amounts or classes: pass --set task=regression"):
        read_labels(counts, "a", "auto", None)
    assert read_labels(counts, "a", "regression", None)[0].classes is None
    with pytest.raises(ValueError, match="'-1' may be a class or no label"):
        read_labels(column([0, 1, -1, -1, -1]), "a", "auto", None)
    regions = column(["EU", "NA", "AS"])
    with pytest.raises(ValueError, match="'NA' may be a class or no label"):
        read_labels(regions, "a", "auto", None)
    assert read_labels(regions, "a", "auto", "NA")[0].classes == ["AS", "EU"]
    assert read_labels(regions, "a", "auto", None, True)[0].classes == ["AS", "EU", "NA"]


def test_free_text_alone_is_enough_and_is_saved(tmp_path):
    texts = [f"{('late parcel', 'great shop')[i % 2]} number {i}" for i in range(40)]
    labels = ["ab"[i % 2] * (i < 12) for i in range(40)]
    gm.fit_table({"text": texts, "kind": labels}, "kind", epochs=20).save(tmp_path / "model.pt")
    result = gm.load(tmp_path)
    assert result.predictions().labels == list("ab" * 20)
    assert result.predictions({"text": ["What a GREAT find", "so late!"]}).labels == ["b", "a"]


def test_a_repeated_id_that_nobody_named_gives_way_to_positions():
    table = {"id": [7, 8, 8, 9], "a": [0, 1, 5, 6], "kind": ["p", "", "q", ""]}
    result = gm.fit_table(table, "kind", epochs=1)
    assert result.ids == result.predictions(table).ids == ["0", "1", "2", "3"]


def test_the_summary_names_every_column(caplog):
    table = {"id": list("wxyz"), "a": [0, 1, 5, 6], "b": [1] * 4, "c": list("ppqq"), "d": DAYS[:4]}
    gm.fit_table(table | {"y": [0.5, 1.5, 2.5, None]}, "y", ignore="c", epochs=1)
    assert caplog.messages[0].splitlines()[1:] == [
        "  the rows' names: 'id'",
        "  number: 'a'",
        "  not used, as it is constant: 'b'",
        "  not used: 'c'",
        "  date: 'd'",
        "  the label, for regression: 'y'",
    ]
    with pytest.raises(ValueError, match="no column that can serve as a feature"):
        gm.fit_table({"b": [1, 1], "y": ["p", "q"]}, "y")


@pytest.mark.parametrize("label", ["kind", "b"])
@pytest.mark.parametrize("rows", [[[0.5, 0, 0, "b"], [0.7, 1, 2, "b"]], [["x", "b"], ["x", "b"]]])
def test_a_missing_header_is_named(tmp_path, rows, label):
    with pytest.raises(ValueError, match="the header seems to be missing"):
        gm.fit_table(samples.write(tmp_path / "t.csv", rows * 3), label)


@pytest.fixture(scope="module")
def frame():
    rows = np.arange(40)
    columns = {
        "id": [f"{i:03}" for i in rows],
        "day": DAYS,
        "size": (rows % 2 + rows / 77).round(3),
    }
    columns |= {"count": pd.array([*rows[1:] % 5, None], "Int64"), "ok": rows % 3 == 0}
    return pd.DataFrame(columns | {"kind": [("p", "q", None)[i % 3] for i in rows]})


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.xz", "csv.zip", "XLSX", "parquet", "feather"])
def test_every_format_gives_the_predictions_of_the_csv(frame, tmp_path, suffix):
    frame.to_csv(tmp_path / "t.csv", index=False)
    path = tmp_path / f"t.{suffix}"
    if suffix == "XLSX":
        frame.to_excel(path, index=False, startrow=2, startcol=1, engine="openpyxl")
    elif suffix.startswith("csv"):
        frame.to_csv(path, index=False)
    else:
        getattr(frame.set_index("id") if suffix == "parquet" else frame, f"to_{suffix}")(path)
    plain, other = (gm.fit_table(source, "kind", epochs=2) for source in (tmp_path / "t.csv", path))
    assert other.ids == plain.ids == list(frame["id"])
    assert torch.equal(other.predict(), plain.predict())
    assert torch.equal(plain.predict(path), plain.predict())


def test_text_in_a_workbook_stays_as_typed(tmp_path):
    cells = ["run 00:00:00", "2024-01-01 00:00:00 start", pd.Timestamp("2024-01-02")]
    pd.DataFrame({"id": cells}).to_excel(tmp_path / "t.xlsx", index=False)
    assert read_table(tmp_path / "t.xlsx", ["id"]).ids("id") == [*cells[:2], "2024-01-02"]


def test_the_sheet_with_the_columns_is_read_or_must_be_named(frame, tmp_path, monkeypatch):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        pd.DataFrame({"about": ["notes"]}).to_excel(book, sheet_name="Notes")
        frame.to_excel(book, sheet_name="All")
        frame[["id", "kind"]][:5].to_excel(book, sheet_name="Few")
    assert len(read_table(path, ["kind", "day"])) == 40
    with pytest.raises(ValueError, match="'Notes', 'All', 'Few': name one with --sheet"):
        read_table(path, ["kind"])
    assert len(read_table(path, ["kind"], sheet="Few")) == 5
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(ValueError, match="pip install python-calamine"):
        read_table(path, ["kind"])
