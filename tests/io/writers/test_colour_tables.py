"""Each viewer's colour table, read by the columns that its manual gives."""

import shlex

import pytest

from brainlvq.io.writers.colour_tables import write_colour_tables
from brainlvq.io.writers.study_files import LEGENDS

# Label, name, red, green and blue from 0 to 255, and whether it shows.
READERS = {
    "itksnap.label": lambda n, r, g, b, alpha, visible, mesh, name: (n, name, (r, g, b), alpha == visible == "1"),
    "fsleyes.lut": lambda n, r, g, b, *name: (n, " ".join(name), [round(255 * float(v)) for v in (r, g, b)], True),
    "freeview.txt": lambda n, name, r, g, b, transparency: (n, name, (r, g, b), transparency == "0"),
    "slicer.ctbl": lambda n, name, r, g, b, opacity: (n, name, (r, g, b), opacity == "255"),
}


@pytest.mark.parametrize("suffix", READERS)
def test_table_has_every_label_and_freesurfer_colours(tmp_path, suffix):
    write_colour_tables(tmp_path, LEGENDS)
    tables = {}
    for kind, legend in LEGENDS.items():
        lines = (tmp_path / "colours" / f"{kind}_{suffix}").read_text().splitlines()
        rows = [READERS[suffix](*shlex.split(line)) for line in lines if not line.startswith(("#", "0 "))]
        tables[kind] = {int(n): (name, tuple(map(int, colour))) for n, name, colour, shows in rows if shows}
        assert list(tables[kind]) == list(legend)
    assert tables["structures"][17] == ("Left-Hippocampus", (220, 216, 20))
    assert tables["parcels"][1024] == ("ctx-lh-precentral", (60, 20, 220))
    assert tables["structures"][2305] == ("ctx-rh-temporal-lobe", (220, 20, 100))


def test_missing_tables_are_added_and_user_changes_are_kept(tmp_path):
    write_colour_tables(tmp_path, {"tissues": LEGENDS["tissues"]})
    (tmp_path / "colours/tissues_fsleyes.lut").write_text("mine")
    write_colour_tables(tmp_path, LEGENDS)
    assert (tmp_path / "colours/tissues_fsleyes.lut").read_text() == "mine"
    assert len(list((tmp_path / "colours").iterdir())) == len(LEGENDS) * len(READERS)
    assert [path.name for path in tmp_path.iterdir()] == ["colours"]
