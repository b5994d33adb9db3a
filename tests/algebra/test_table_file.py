import numpy as np
import pytest
from hypothesis import given, strategies as st

from bconv.algebra import load_table

# Not symmetric, so that rows and columns cannot be confused.
CLEAN = "0,2,1\n1,0,2\n2,1,0\n"
TABLE = [[0, 2, 1], [1, 0, 2], [2, 1, 0]]
FRAME = ",0,1,2\n0,0,2,1\n1,1,0,2\n2,2,1,0\n"

SAVED = {
    "clean": CLEAN,
    "Windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "Unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "Excel": "sep=;\n0;2;1;\n1;0;2;\n2;1;0;\n;;;\n",
    "typed": "\n 0, 2, 1  \n\n1 ,0 ,2\n2,1,0",
    "quoted": '"0","2","1"\n1.0,0.0,2.0\n2,1,0\n',
    "decimal commas": "0,0;2,0;1,0\n1;0;2\n2;1;0\n",
    "aligned": "0  2  1\n1  0  2\n2  1  0\n",
    "fenced": f"```csv\n{CLEAN}```",
    "title and note": f"Subtraction, mod 3\nOrder,3\n\n{FRAME}\nSource: my notes, 2024\n",
    "title as wide as the table": f"Subtraction mod 3\n{CLEAN.replace(',', ' ')}end of table",
    "comments": "# a - b\n0,2,1  # first\n# 9,9,9\n1,0,2\n2,1,0\n",
    "away from the corner": ",My table,,\n,,,\n,0,2,1\n,1,0,2\n,2,1,0\n",
    "to_csv": FRAME,
    "to_csv with tabs": FRAME.replace(",", "\t"),
    "to_csv with an index label": "a" + FRAME,
    "to_csv without an index": "0,1,2\n" + CLEAN,
    "to_csv without a header": FRAME.partition("\n")[2],
    "to_csv of names": ",b0,b1,b2\na0,0,2,1\na1,1,0,2\na2,2,1,0\n",
    "to_string": "   0  1  2\n0  0  2  1\n1  1  0  2\n2  2  1  0",
    "Markdown": "| - | 0 | 1 | 2 |\n|--:|--|--|--|\n| 0 | 0 | 2 | 1 |\n|1|1|0|2|\n|2|2|1|0|",
    "with a bar": "- | 0 1 2\n--+------\n0 | 0 2 1\n1 | 1 0 2\n2 | 2 1 0\n",
    "R": '"V1" "V2" "V3"\n"1" 0 2 1\n"2" 1 0 2\n"3" 2 1 0\n',
    "shuffled": ",2,0,1\n1,2,1,0\n2,0,2,1\n0,1,0,2\n",
    "counted from 1": "∘,1,2,3\n1,1,3,2\n2,2,1,3\n3,3,2,1\n",
    "named elements": "Table of r and s\n*,e,r,s\ne,e,s,r\ns,s,r,e\nr,r,e,s\n",
}


def read(folder, data):
    (folder / "table.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_table(folder / "table.csv").table.tolist()


@pytest.mark.parametrize("name", SAVED)
def test_tables_as_people_save_them(tmp_path, name):
    assert read(tmp_path, SAVED[name]) == TABLE


@given(
    st.integers(2, 13),
    st.sampled_from([" ", ",", "\t", ";"]),
    st.sampled_from(["%.18e", "%d", "%5.1f"]),
    st.sampled_from(["", "My table", "a times b, as saved\nby NumPy"]),
    st.sampled_from(["# ", ""]),
)
def test_savetxt(tmp_path, size, delimiter, fmt, header, comments):
    table = np.random.default_rng(size).permutation(size**2).reshape(size, size) % size
    np.savetxt(tmp_path / "t", table, fmt, delimiter, header=header, comments=comments)
    assert load_table(tmp_path / "t").table.tolist() == table.tolist()


@given(st.integers(2, 6), st.integers(0, 999), st.booleans(), st.booleans())
def test_labels_on_either_side_of_any_table(tmp_path, size, seed, index, header):
    table = np.random.default_rng(seed).integers(size, size=(size, size)).tolist()
    rows = [[""] * index + [*range(size)]] * header
    rows += [[number] * index + row for number, row in enumerate(table)]
    assert read(tmp_path, "\n".join(",".join(map(str, row)) for row in rows)) == table


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1,2\n1,2\n2,0,1", "row 2 has 2 values, but the table has 3 rows"),
        ("0,1\n\n1,2", r"row 2 \(line 3\) holds 2 in column 2, .* from 0 to 1"),
        (
            "0,1,2,3\n\n1,2,3,0\n2,3,0,1",
            "row 1 holds 3 in column 3, .* first column served as labels",
        ),
        (",0,1,\n0,0,2,\n1,1,0,\n2,2,1,", "row 1 has 3 values, but the table has 4 rows"),
        ("n/a,2,1\n1,0,2\n2,1,0", "first row and column served as labels"),
        ("0,0,0\n0,1,2", "row 1 has 3 values, but the table has 2 rows"),
        ("0,1\n\n1,#DIV/0!", r"row 2 \(line 3\) holds '#DIV/0!' in column 2"),
        ("0,1,2\nsee below\n1,2,0\n2,0,1", "row 1 has 3 values, but the table has 4 rows"),
        ("0,-1\n1,0", "row 1 holds -1"),
        ("0,1\n1,0.5", "row 2 holds 0.5"),
        ("0,1\n1,1e999", "row 2 holds inf"),
        (",e,a\ne,e,a\na,a,x", r"row 2 \(line 3\) holds 'x' in column 2"),
        ("0" + FRAME, "line 1 and the first column may be labels or values"),
        (",1,2,3\n1,1,1,1\n2,1,2,2\n3,1,2,2", "1 may be a label, or an element counted from 0"),
        (",e,a\na,0,1\ne,1,1", "labels are in different orders"),
        ("", "2 to 256 rows; got 0"),
        ("0\n" * 300, "2 to 256 rows; got 300"),
        ("0,1\n" * 5000, "2 to 256 rows; got 5000"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_and_unclear_tables_name_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)
