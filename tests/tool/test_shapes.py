import pytest

from cnnbench.errors import BadInput
from cnnbench.sweep import grid, shapes

CLEAN = "name,cin,cout,k,size,batch\nfirst,3,64,3,32x48,8\nÜber,64,128,5,16,1\n"
ROWS = [
    {"name": "first", "cin": 3, "cout": 64, "k": (3, 3), "size": (32, 48), "batch": 8},
    {"name": "Über", "cin": 64, "cout": 128, "k": (5, 5), "size": (16, 16), "batch": 1},
]


def read(tmp_path, text, given=(), encoding="utf-8"):
    path = tmp_path / "shapes.csv"
    path.write_bytes(text.encode(encoding))
    return shapes.read(path, given)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        CLEAN.replace(",", "\t").replace("\n", "\r"),
        "Our layers: cin, cout, k\n,,,\n\n" + CLEAN.replace("\n", ",,\n\n"),
        "sep=;\n" + CLEAN.replace(",", " ; ").replace("name ; cin", "Name ; CIN").replace("32x48", "32 X 48"),
        CLEAN.replace("first,3,64", '"first", "3.0","64,00"'),
        CLEAN.replace("3,64,3", '3E+00,"6,40E+01",3.0000').replace("128", "1.28e2"),
    ],
)
def test_files_as_spreadsheets_save_them(tmp_path, text):
    assert [{key: row[key] for key in row if key != "place"} for row in read(tmp_path, text)] == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n" + CLEAN.replace(",128,", ",many,"), "row 4, column cout: must be a whole number"),
        (CLEAN.replace(",128,", ",1.024,"), "row 3, column cout: .* no separators"),
        (CLEAN.replace(",128,", ",1,024,"), "row 3, column k: .* not .024"),
        (CLEAN.replace(",16,1", ",16,1,1"), "row 3, column 7"),
        (CLEAN.replace(",128,", ",,"), "row 3, column cout: the cell is empty"),
        (CLEAN.replace("batch", "batches"), "unknown column 'batches'"),
        (CLEAN.replace("batch", "K"), "'k' twice"),
        (CLEAN.replace(",128,", ",1.02E+03,"), "row 3, column cout: .* rounded"),
        (CLEAN.replace(",128,", ",1.28E+01,"), "row 3, column cout: must be a whole number"),
        ("c,batch,notes\n8,1,024,\n", "row 2 is longer than the header"),
        ("3,64,3,32,8\n", "no header row"),
        ("name,k\n\n", "no shapes"),
        ("c,k\n" + "1,1\n" * 10_001, "limit is 10,000"),
    ],
    ids=range(13),
)
def test_a_fault_is_named_with_its_place(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("heading", ["notes", "Remarks", "#", "Layer name", "MACs", "count", "time (ms)", "speedup"])
def test_a_column_that_is_no_option_is_ignored_with_a_note(tmp_path, capsys, heading):
    text = f"{heading},{CLEAN}".replace("\nfirst", '\n"slow, why?",first').replace("\nÜ", "\n2,Ü")
    assert [{key: row[key] for key in row if key != "place"} for row in read(tmp_path, text)] == ROWS
    assert "ignoring" in capsys.readouterr().err


@pytest.mark.parametrize(
    "heading",
    ["strides", "kernel_size", "OutChannels", "pad", "srtide", "cim", "S", "BS", "filters", "stride (h)", "c_out"],
)
def test_a_column_that_may_mean_an_option_is_refused(tmp_path, heading):
    with pytest.raises(BadInput, match="may mean an option"):
        read(tmp_path, f"c,k,{heading}\n8,3,2\n")


def test_another_encoding_is_named(tmp_path):
    with pytest.raises(BadInput, match="not UTF-8"):
        read(tmp_path, CLEAN, encoding="utf-16")


def test_options_fill_empty_cells_and_multiply_the_rows(tmp_path):
    rows = read(tmp_path, "c,batch,Next-K,pass,bias\n8,,5,both,NO\n16,2,,train,\n", given=["batch"])
    found = [
        (v["c"], v["batch"], v["next_k"], v["pass"], v["bias"]) for v in grid.combinations(rows, {"batch": [1, 4]})
    ]
    assert found == [(8, n, 5, name, False) for n in (1, 4) for name in ("forward", "train")] + [
        (16, 2, None, "train", True)
    ]


@pytest.mark.parametrize(
    ("text", "values"),
    [("3, 5,3", [3, 5]), ("1..3,8", [1, 2, 3, 8]), ("8..30+8", [8, 16, 24]), ("16..256x4", [16, 64, 256])],
)
def test_lists_and_ranges(text, values):
    assert grid.parse_list("c", text) == values
