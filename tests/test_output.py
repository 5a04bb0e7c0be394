from dataclasses import replace
from html.parser import HTMLParser

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from models import MEANS, normals

import jaxgkm as gkm

HOSTILE = r"<script>alert(1)</script> & $\frac{ 5%_"


@pytest.fixture(scope="module")
def study():
    return gkm.simulate(
        {HOSTILE: MEANS}, {"_a": gkm.Scenario(normals())}, 20, 50, jax.random.key(0)
    )


def parsed(report):
    parser, tags, texts = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(report._repr_html_())
    return tags, "".join(texts)


def test_names_stay_text_in_a_notebook(study):
    frame = pd.DataFrame({HOSTILE: [1.0, 2, 3, 8, 9, 11]})
    for report in study, gkm.fit(MEANS, frame), gkm.bootstrap(MEANS, frame, 5):
        tags, text = parsed(report)
        assert "table" in tags
        assert "script" not in tags
        assert HOSTILE in text
        assert HOSTILE in repr(report)


def test_names_stay_text_in_a_terminal(study):
    text = str(replace(study, methods=("a\nb\x1b[2J",)))
    assert r"a b\x1b[2J" in text
    assert len(text.splitlines()) == 4


def test_names_stay_text_in_latex(study):
    named = replace(study, methods=(r"\input{x} & 5% ε²",), scenarios=("[1]_a",))
    lines = named.to_latex("test_error").splitlines()
    mean, se = str(study["_a", HOSTILE, "test_error"]).split(" ± ")
    assert lines[2] == r"scenario & method & test\_error \\"
    assert lines[4].split(" & ") == [
        r"{}[1]\_a",
        r"\textbackslash{}input\{x\} \& 5\% $\epsilon$$^2$",
        rf"{mean} $\pm$ {se} \\",
    ]


def test_names_stay_text_in_a_picture(study):
    ax = gkm.plot.study(replace(study, scenarios=("$1 or $2",)))
    gkm.plot.curve([0, 1], [0, 1], ax, label="_hidden $x^$")
    ax.figure.draw_without_rendering()
    assert len(ax.get_legend().get_texts()) == 2
    assert ax.get_xticklabels()[0].get_text() == r"\$1 or \$2"
    mean, se, _ = study["_a", HOSTILE, "test_error"]
    bar = ax.containers[0].lines[2][0].get_segments()[0]
    np.testing.assert_allclose(bar[:, 1], [mean - 2 * se, mean + 2 * se])
    plt.close(ax.figure)
