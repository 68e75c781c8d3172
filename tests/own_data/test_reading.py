"""Files as people save them give the clean file's numbers, or a message that names the cause."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gsl_models.tables.columns import encode, read_column
from gsl_models.tables.edges import both_ways, given_edges, read_edges
from gsl_models.tables.labels import read_labels
from gsl_models.tables.numbers import NO_VALUE, parse, read_numbers
from gsl_models.tables.reading import read_table

CLEAN = """id,length,mass,colour,kind
007,1.25,1200.5,red,rosé
Zoë,2.5,980.25,blue,
a b,-0.75,15000.75,red,white
x4,3.125,2200.5,blue,rosé
x5,0.5,310.5,red,white
"""
IDS = ["007", "Zoë", "a b", "x4", "x5"]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def saved(tmp_path):
    def save(text, name="t.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


def features_of(table, names):
    return [feature for name in names if (feature := read_column(table, name)[0])]


def understood(source, **options):
    table = read_table(source, ["id", "kind"], **options)
    id, label = table.require("id"), table.require("kind")
    target, y = read_labels(table, label, "auto", None)
    features = features_of(table, [n for n in table.columns if n not in (id, label)])
    return table.ids(id), target.classes, y.tolist(), encode(table, features).tolist()


def test_the_clean_file(saved):
    ids, classes, y, x = understood(saved(CLEAN))
    assert (ids, classes, y) == (IDS, ["rosé", "white"], [0, -1, 1, 0, 1])
    assert np.argsort(np.array(x)[:, 0]).tolist() == [2, 4, 0, 1, 3]
    assert [row[2:] for row in x[:2]] == [[0, 1], [1, 0]]


SAME = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": GERMAN,
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"').replace("15000.75", '"15,000.75"'),
    "thousands points": GERMAN.replace("1200,5", "1.200,5"),
    "thousands spaces": GERMAN.replace("1200,5", "1\xa0200,5"),
    "currency": CLEAN.replace("980.25", "$980.25"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
    "title": "Wines, by kind\n\n" + CLEAN,
    "padded title": "Wines, 2024;;;;\n;;;;\n" + GERMAN,
    "separator line": "sep=;\n" + GERMAN,
    "header case": CLEAN.replace("id,length", "ID,Length").replace("kind", " KIND "),
    "spaces": CLEAN.replace(",", ", "),
    "no-break spaces": CLEAN.replace(",red", ",\xa0red"),
    "a space before a quote": CLEAN.replace(",red", ', "red"'),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "totals": CLEAN + "Total,6.625,19692.5,,\n",
    "value case": CLEAN.replace("310.5,red,white", "310.5,Red,WHITE"),
    "decomposed accent": CLEAN.replace("blue,rosé", "blue,rose\u0301"),
    "constant column": CLEAN.replace("\n", ",7\n").replace("kind,7", "kind,seven"),
    "free text": re.sub(r"(?m)^([^,]*),(.*)$", r"\1,\2,about \1", CLEAN),
}


@pytest.mark.parametrize("name", SAME)
def test_variants_give_the_clean_result(saved, name):
    assert understood(saved(SAME[name])) == understood(saved(CLEAN))


REFUSED = [
    (CLEAN.replace("2.5,", "about 2,"), "row 3, column 'length': 'about 2' is not a number"),
    (CLEAN.replace("2.5,", "1_0,"), "row 3, column 'length': '1_0' is not a number"),
    (CLEAN.replace("2.5,", "inf,"), "row 3, column 'length': 'inf' is infinite"),
    (CLEAN.replace("2.5,", '"2,5",'), "row 3, column 'length': '2,5' is not a number when"),
    ("Title\n\n" + CLEAN.replace("x4", "007"), "row 7, column 'id': duplicate id '007'.* row 4"),
    (CLEAN.replace("x4", ""), "row 5, column 'id': the id is blank"),
    (CLEAN.replace("3.125", "3,125"), "row 5: 6 cells"),
    (CLEAN.replace(",310.5,red,white", ""), "row 6: 2 cells"),
    (CLEAN.replace("x4", '"x4'), "row 5: .* quotation mark"),
    (CLEAN.replace("mass", "length"), "two columns are named 'length'"),
    (CLEAN.replace("mass", ""), "column 3 has values but no name"),
    (CLEAN.replace("kind", "kinds"), "no column 'kind'. Did you mean 'kinds'"),
    (CLEAN.replace("white", "rosé"), "only the class 'rosé'"),
    ("id;a;kind\nx;1,200;p\ny;3,400;q\n", "row 2, column 'a': the comma in '1,200' may mark"),
    ("id,kind\n", "no rows below its header"),
    ("", "is empty"),
]


@pytest.mark.parametrize(("text", "message"), REFUSED, ids=[m for _, m in REFUSED])
def test_refusals_name_the_place(saved, text, message):
    with pytest.raises(ValueError, match=message):
        understood(saved(text))


def test_another_encoding_must_be_named(saved):
    path = saved(CLEAN, "windows.csv", "cp1252")
    with pytest.raises(ValueError, match=r"row 2: this is not UTF-8.*--encoding"):
        understood(path)
    assert understood(path, encoding="cp1252") == understood(saved(CLEAN))


@pytest.mark.parametrize(
    ("other", "decimal", "value"),
    [("0,5", None, 1.2), ("0.5", None, 1200), ("5", ",", 1.2), ("5", ".", 1200)],
)
def test_an_ambiguous_number_follows_the_table_or_the_option(saved, other, decimal, value):
    table = read_table(saved(f"a;b\n1,200;{other}\n"), ["a"], decimal=decimal)
    assert read_numbers(table, "a")[0].tolist() == [value]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.floats(-1e9, 1e9), st.sampled_from(["", ",", " ", "'"]), st.booleans())
def test_numbers_in_any_style(value, group, comma):
    text = f"{value:,.3f}".replace(",", group)
    text = text.translate(str.maketrans(".,", ",.")) if comma else text
    assert parse(text, "," if comma else ".") == round(value, 3)


@pytest.mark.parametrize("blank", sorted(NO_VALUE))
def test_a_missing_number_becomes_the_median(saved, caplog, blank):
    found = understood(saved(CLEAN.replace("3.125", blank)))[3]
    assert "missing value in row 5, column 'length'" in caplog.text
    assert found[4][0] < found[3][0] < found[0][0]  # between 0.5 and 1.25


def test_a_column_of_ones_and_blanks_is_a_flag(saved):
    assert understood(saved("id,a,kind\nx,1,p\ny,,q\nz,1,q\n"))[3] == [[1], [0], [1]]


def test_one_outlier_does_not_flatten_a_column():
    table = read_table({"a": np.append(np.linspace(-1, 1, 99), 1e12)}, [])
    x = encode(table, features_of(table, ["a"]))
    assert x[98] - x[0] > 2
    assert x.max() <= 3


@pytest.mark.parametrize(
    ("cells", "categorical", "classes"),
    [
        (["AA", "Aa", "aa"], False, ["AA", "Aa", "aa"]),
        (["yes", "Yes", "no", "No"], False, ["no", "yes"]),
        (["yes", "Yes"], True, ["Yes", "yes"]),
        (["1", "1.0", "01", "NA"], False, ["01", "1"]),
        (["None", "mild"], False, ["None", "mild"]),
        (["-1", "1"], False, ["-1", "1"]),
        (["0.5", "1.7", "2.9"], False, None),
        (["0.5", "1.7", "2.9"], True, ["0.5", "1.7", "2.9"]),
    ],
)
def test_what_counts_as_a_class(cells, categorical, classes):
    table = read_table({"kind": cells}, [])
    assert read_labels(table, "kind", "auto", None, categorical)[0].classes == classes


def test_arrays_and_frames_give_the_files_result(saved, tmp_path):
    path = saved(CLEAN)
    frame = pd.read_csv(path, dtype={"id": str})
    arrays = {name: np.array(column.fillna("").tolist()) for name, column in frame.items()}
    np.savez(tmp_path / "t.npz", **arrays)
    assert understood(frame) == understood(tmp_path / "t.npz") == understood(path)


def test_a_matrix_with_edges_and_a_mask(tmp_path):
    arrays = {"x": np.eye(4, 2), "y": [0, 1, -1, 0], "mask": [1, 0, 0, 1]}
    np.savez(tmp_path / "t.npz", **arrays, edge_index=[[0, 1, 2], [1, 2, 3]])
    table = read_table(tmp_path / "t.npz", ["y"])
    assert list(table.columns) == ["x[0]", "x[1]", "y"]
    assert read_labels(table, "y", "auto", None)[1].tolist() == [0, 1, -1, 0]
    assert given_edges(table, None, None)[0].tolist() == [[0, 1, 2], [1, 2, 3]]


def test_bad_arrays(saved, tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}, {}]))
    for source, message in [
        (tmp_path / "objects.npz", "Object arrays cannot be loaded"),
        (saved(CLEAN, "text.npz"), "cannot be read as a .npz file"),
        (saved(CLEAN, "t.json"), "save the table as CSV"),
        (saved(CLEAN, "t.xlsx"), "cannot be read as a .xlsx file"),
        (saved(CLEAN, "t.csv.gz"), "cannot be read as a .gz file"),
        (saved(CLEAN, "t.parquet"), "cannot be read as a .parquet file"),
        ({"a": [1, 2], "b": [1]}, "'b' must be a vector or a matrix of 2 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_table(source, [])


@pytest.mark.parametrize(
    "text",
    [
        "source,target,weight\n007,Zoë,0.5\nx4,x5,2\n",
        "007,Zoë,0.5\nx4,x5,2\n",
        "# a comment\n007 Zoë 0.5\nx4 x5 2\n",
        "\ufeffLinks\r\n\r\nWeight;To;From\r\n0,5;Zoë;007\r\n;;\r\n2;x5;x4\r\n",
        "a,b,weight\n007,Zoë,0.5\nZoë,007,0.25\nx4,x5,2\nx4,x5,2\n",
    ],
)
def test_edge_lists(saved, text):
    index, weights = both_ways(read_edges(saved(text), IDS), len(IDS))
    assert index.tolist() == [[0, 1, 3, 4], [1, 0, 4, 3]]
    assert weights.tolist() == [0.5, 0.5, 2, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,target\n007,x4\nx4,7\n", "row 3, column 'target': unknown id '7'"),
        ("1,2\n007,x4\n", "row 1, column 'source': unknown id '1'"),
        ("007,x4,-1\n", "row 1, column 'weight': a weight must be from 0"),
        ("007,x4\nx5\n", "row 2, column 'target': unknown id ''"),
        ("source,target\n", "holds no edges"),
    ],
)
def test_bad_edge_lists(saved, text, message):
    with pytest.raises(ValueError, match=message):
        read_edges(saved(text), IDS)
