import pandas as pd
import pytest

from brainlvq.io.writers.shared_tables import write_shared_table

COLUMNS = ["study", "ml"]


def read_backups(directory):
    return {path.name: path.read_bytes() for path in directory.glob("kept*")}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_user_column_is_preserved_and_file_backed_up_once(tmp_path, encoding):
    path, rows = tmp_path / "volumes.tsv", [{"study": name, "ml": 1} for name in ("007", "a", "b", "é")]
    write_shared_table(path, COLUMNS, rows)
    table = pd.read_csv(path, sep="\t", dtype=str).iloc[::-1]
    table.insert(0, "score é", ["-1", 'a\t"b"', "=A1", "007"])
    table.to_csv(path, sep="\t", index=False, encoding=encoding)
    saved = path.read_bytes()
    for _ in range(2):
        write_shared_table(path, COLUMNS, rows)
        written = pd.read_csv(path, sep="\t", dtype=str, index_col="study")
        assert written["score é"].to_dict() == table.set_index("study")["score é"].to_dict()
        assert read_backups(tmp_path) == {"kept1-volumes.tsv": saved}


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        (b"study\tml\tage\n7\t1\t61\ngone\t2\t70\n", "study\tml\tage\n007\t3\t61\nnew\tn/a\tn/a\n"),
        (b"study\tml\n007\t9\n", "study\tml\n007\t3\nnew\tn/a\n"),
        (b"PK\0\3\xff", "study\tml\n007\t3\nnew\tn/a\n"),
    ],
)
def test_only_a_modified_table_is_backed_up(tmp_path, saved, expected):
    path = tmp_path / "volumes.tsv"
    for volume_ml in (1, 2):
        write_shared_table(path, COLUMNS, [{"study": "007", "ml": volume_ml}])
    path.write_bytes(saved)
    write_shared_table(path, COLUMNS, [{"study": "007", "ml": 3}, {"study": "new"}])
    assert path.read_text() == expected
    assert read_backups(tmp_path) == {"kept1-volumes.tsv": saved}


def test_generated_column_is_dropped_when_no_longer_requested(tmp_path):
    path, rows = tmp_path / "volumes.tsv", [{"study": "a", "ml": 1, "surname": "Smith"}]
    write_shared_table(path, COLUMNS, rows, ["surname"])
    assert path.read_text() == "study\tml\tsurname\na\t1\tSmith\n"
    write_shared_table(path, COLUMNS, rows)
    assert path.read_text() == "study\tml\na\t1\n" and read_backups(tmp_path) == {}


def test_user_column_is_backed_up_when_covariate_replaces_it(tmp_path):
    path = tmp_path / "volumes.tsv"
    path.write_text("study\tml\tage\na\t1\t61\n")
    write_shared_table(path, COLUMNS, [{"study": "a", "ml": 2}])
    merged = path.read_bytes()
    write_shared_table(path, COLUMNS, [{"study": "a", "ml": 2, "age": 70}], ["age"])
    assert path.read_text() == "study\tml\tage\na\t2\t70\n"
    assert read_backups(tmp_path)["kept2-volumes.tsv"] == merged
