import pytest
from hypothesis import HealthCheck, settings

import xentops as xo
from xentops.core.signature import forget_bindings
from xentops.runtime import settings as runtime

QUIET = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
settings.register_profile("quick", max_examples=120, derandomize=True, **QUIET)
settings.register_profile("medium", max_examples=500, print_blob=True, **QUIET)
settings.register_profile("long", max_examples=3000, print_blob=True, **QUIET)
settings.load_profile("quick")


def use_target(name):
    runtime.use_target(name)
    forget_bindings()


@pytest.fixture(params=runtime.TARGETS)
def target(request):
    """Run a test on every CPU target that this machine has."""
    before = runtime.active_target()
    use_target(request.param)
    yield request.param
    use_target(before)


@pytest.fixture
def set_threads():
    """Give a test `set_num_threads`, and undo it afterwards."""
    before = xo.get_num_threads()
    yield xo.set_num_threads
    xo.set_num_threads(before)
