import csv

import closing
import conjecture
import efficiency
import opening
import slide_figures
import slides


def test_the_script_draws_every_figure(tmp_path):
    slides.main(["--out", str(tmp_path)])
    assert {path.stem for path in tmp_path.glob("*.png")} == {
        "opening",
        "closing",
        *slide_figures.FIGURES,
    }


def test_the_efficiency_script_draws_every_figure(tmp_path, capsys):
    efficiency.main(["--replicates", "20", "--out", str(tmp_path)], dimensions=[1], sizes=[500])
    assert len(list(tmp_path.glob("*.png"))) == 6
    assert "formula 0.3393" in capsys.readouterr().out


def test_the_opening_shows_2_means_break_down_and_the_others_hold():
    clean, spoilt = ([fit.centers for fit in opening.fits(x)] for x in opening.samples(0))
    moves = [abs(a - b).max() for a, b in zip(clean, spoilt, strict=True)]
    assert moves[0] > 5
    assert max(moves[1:]) < 0.5


def test_the_closing_shows_tclust_follow_the_shapes_that_trimmed_means_cut_across():
    means, tclust = (error for _, error in closing.fits(closing.sample(0)).values())
    assert tclust < 0.02 < 0.08 < means


def test_the_conjecture_on_a_small_grid(tmp_path, capsys):
    grid = conjecture.GRID | {"penalty": ["r²"], "generator": ["normal", "wide tenth"], "p": [2]}
    conjecture.main(
        ["--replicates", "1", "--out", str(tmp_path)], grid | {"alpha": [0.0], "delta": [2.0]}
    )
    assert "Counterexamples: 0" in (report := capsys.readouterr().out)
    assert "Optimal under F₀: 1 of 2" in report
    rows = list(csv.DictReader((tmp_path / "conjecture.csv").read_text("utf-8").splitlines()))
    assert [row["status"] for row in rows] == ["SUCCESS", "SUCCESS", "TIED", "SUCCESS"]
