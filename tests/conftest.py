import jax
import pytest

# The library must not lean on silent broadcasting. x64 stays off, as it is for most users.
jax.config.update("jax_numpy_rank_promotion", "raise")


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


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_code():
    """Together, the suite's programs would pass Linux's limit on a process's memory maps."""
    yield
    jax.clear_caches()
