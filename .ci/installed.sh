#!/usr/bin/env bash
# Install the package with no extras, from a wheel and from a git URL, and use it from elsewhere.
set -euo pipefail
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The wheel is built from the source archive, so this checks both.
.venv/bin/python -m build --outdir "$work" .
cd "$work"
python3 -m venv venv
for source in "$work"/*.whl "git+file://$root"; do
    venv/bin/pip install --quiet "$source"
    venv/bin/python - <<'PYTHON'
import jax
import jaxgkm as gkm

F, means = gkm.Mixture([gkm.Normal(-1, 1), gkm.Normal(1, 1)]), gkm.GeneralizedKMeans(2)
print(gkm.simulate({"2-means": means}, {"clean": gkm.Scenario(F)}, 100, 100, jax.random.key(0)))
print(gkm.influence(lambda G: gkm.fit(means, G).centers[:, 0], F, [-1.0, 2.5]))
for extra in "plot", "sklearn":
    try:
        getattr(gkm, extra)
    except ModuleNotFoundError as error:
        assert f"pip install 'jaxgkm[{extra}]'" in str(error)
    else:
        raise AssertionError(f"{extra} was installed without being asked for")
PYTHON
    venv/bin/pip uninstall --quiet --yes jaxgkm
done
