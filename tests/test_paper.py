import csv
import math

import figures
import paper
import pytest
import tables


@pytest.mark.optimized
def test_all_183_cells_agree_with_the_reproduced_values():
    cells = tables.reproduce(replicates=10_000, seed=1)
    assert len(cells) == 183
    for cell in cells:
        error = math.hypot(cell["se"], float(cell["mc_se"]))
        assert abs(cell["ours"] - float(cell["reproduced"])) <= 4 * error + 1e-6, cell


def test_the_script_writes_every_table_and_figure(tmp_path, capsys):
    paper.main(["--replicates", "20", "--out", str(tmp_path)])
    assert "Table 3" in capsys.readouterr().out
    assert len(list(csv.DictReader((tmp_path / "tables.csv").read_text().splitlines()))) == 183
    assert {path.stem for path in tmp_path.glob("*.png")} == set(figures.FIGURES)
