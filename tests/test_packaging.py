import subprocess
import sys

import pytest

from jaxgkm._numerics.extras import extra


def test_importing_loads_no_extra_and_changes_no_setting():
    script = """
import sys, jax
before = dict(jax.config.values)
import jaxgkm
from jax._src import xla_bridge
assert before.items() <= jax.config.values.items()
assert not xla_bridge.backends_are_initialized(), "jax.distributed could not start"
assert not {"matplotlib", "sklearn", "pandas", "polars", "narwhals", "optax"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize("name", ["plot", "sklearn", "pandas"])
def test_a_missing_extra_is_named_with_its_command(name):
    with pytest.raises(ImportError, match=rf"pip install .*\[{name}\]"), extra(name):
        import not_installed  # noqa: F401
