import unicodedata

import pytest
from data.writers import NAMES, contents, encode, expected, pictures, put

from keyfold.data import load_data
from keyfold.support.errors import DataError

X, Y = pictures(6)
FILES = ["a 1.png", "café.png", "c.png", "d.png", "e.png", "f.png"]
ROWS = "".join(f"img/{file},{NAMES[label]}\n" for file, label in zip(FILES, Y, strict=True))
CLEAN = "path,label\n" + ROWS


@pytest.fixture
def load(tmp_path):
    for file, image in zip(FILES, X, strict=True):
        put(tmp_path / "img" / file, encode(image))
    return lambda text: load_data(put(tmp_path / "labels.csv", text))


SAME = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "blank rows": CLEAN.replace("\n", "\n\n,\n"),
    "title": "Photos, spring 2024\n\n" + CLEAN,
    "header case": "File Name,CLASS\n" + ROWS,
    "foreign header": "Datei,Tier\n" + ROWS,
    "no header": ROWS,
    "backslashes": CLEAN.replace("/", "\\"),
    "path case": CLEAN.replace("img/", "IMG/").replace(".png", ".PNG"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "quotes": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "index column": "".join(f"{n or ''},{row}\n" for n, row in enumerate(CLEAN.splitlines())),
    "joined files": CLEAN.replace("img/d", "path,label\nimg/d"),
}


@pytest.mark.parametrize("form", SAME)
def test_spreadsheet_forms_read_as_the_clean_file(load, form):
    assert contents(load(SAME[form])) == expected(X, Y)


@pytest.mark.parametrize("one", ["1", "1.0", '"1,00"', "1.00E+00", "1E+00", "\uff11"])
def test_a_number_is_one_class_in_any_format(load, one):
    data = load(f"path,label\nimg/c.png,1\nimg/d.png,{one}\nimg/e.png,10\nimg/f.png,2\n")
    assert data.classes == ("1", "2", "10")


def test_words_may_be_classes_beside_numbers(load):
    data = load("".join(f"img/{file},{label}\n" for file, label in zip(FILES, ["7", "8", "ace"] * 2, strict=True)))
    assert data.classes == ("7", "8", "ace")


def test_a_split_column(load):
    data = load(
        "path,label,split\n" + ROWS.replace("\n", ",Train\n", 4).replace("e\nimg/f", "e,test\nimg/f")[:-1] + ",test"
    )
    assert contents(data, "test") == expected(X[4:], Y[4:])


def test_a_table_for_each_split(load, tmp_path):
    rows = ROWS.splitlines()
    put(tmp_path / "train.csv", "\n".join(rows[:4]))
    put(tmp_path / "test.csv", "\n".join(rows[4:]))
    assert contents(load_data(tmp_path), "test") == expected(X[4:], Y[4:])


REFUSED = {
    "line 8 has no label": CLEAN + "img/c.png,\n",
    "only 'n/a'": CLEAN + "img/c.png,n/a\n",
    "only '#DIV/0!'": CLEAN + "img/c.png,#DIV/0!\n",
    "only 'N/A'": CLEAN + "img/c.png,N/A\n",
    "only 'inf'": CLEAN + "img/c.png,inf\n",
    "numbers, except for 'about 2'": "".join(
        f"img/{file},{n % 2 if n else 'about 2'}\n" for n, file in enumerate(FILES)
    ),
    r"first\.pgn": "img/first.pgn,cat\n" + ROWS,
    "line 8 has too many cells": CLEAN + "img/c.png,dog, small\n",
    "quote left open": CLEAN.replace(",dog", ',"dog', 1),
    "two labels": CLEAN + "img/c.png,cat\n",
    "'Cat' and 'cat'": CLEAN.replace("cat", "Cat", 1),
    "ambiguous label '1.000'": "path,label\nimg/c.png,1\nimg/d.png,1.000\n",
    "control characters": CLEAN.replace("cat", "\x1b[32mcat", 1),
    "several columns": "path,class,category\nimg/c.png,a,b\n",
    "no columns of paths and labels": "path,split\nimg/c.png,train\nimg/d.png,test\n",
    "the split 'holdout'": "path,label,split\nimg/c.png,a,holdout\n",
    "CSV UTF-8": CLEAN.encode("cp1252"),
    "not UTF-8": CLEAN.encode("utf-16-le"),
    "holds no images": "path,label\n",
    r"(?s)2 of 8 images.*gone\.png.*lost\.png": CLEAN + "gone.png,cat\nlost.png,dog\n",
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_ambiguous_table_is_refused_with_the_cause(load, message):
    with pytest.raises(DataError, match=message):
        load(REFUSED[message])
