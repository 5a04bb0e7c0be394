import gc
import os

import jax
import matplotlib as mpl
import pytest

# The library must not lean on silent broadcasting. x64 stays off, as it is for most users.
jax.config.update("jax_numpy_rank_promotion", "raise")
mpl.use("agg")
# Idle BLAS threads spin, which takes time from the other worker.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Tracing makes millions of objects and tracebacks. These two settings nearly halve its time.
gc.set_threshold(500_000, 20, 20)
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)

# Long files that come late in the alphabet. They go first, so that neither worker ends alone.
EARLY = "test_normal", "test_reference", "test_sklearn", "test_slides", "test_space", "test_trans"


@pytest.fixture(autouse=True, scope="session")
def share_compiled_code(tmp_path_factory):
    """Compiling is most of the suite's time, and many files and both workers repeat programs."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(shared / "compiled"))


@pytest.fixture(autouse=True, scope="session")
def give_way_to_the_compilers_threads(share_compiled_code):
    """XLA builds an MLIR context for each kernel that waits for them: a sixth of its time."""
    # A program that no cache holds starts them. On Linux they then keep their priority.
    jax.jit(lambda x: x + os.getpid())(0)
    os.nice(10)


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles something."""
    events = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile every test as for users")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.path.name.startswith(EARLY))


def pytest_runtest_setup(item):
    """Most programs run only once here, and compile sooner without LLVM's passes."""
    optimized = item.config.getoption("optimized") or item.get_closest_marker("optimized")
    jax.config.update("jax_disable_most_optimizations", not optimized)


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    yield
    # The next file may want its programs optimized, which JAX's caches do not look at.
    jax.clear_caches()
    gc.collect()
