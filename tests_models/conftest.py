import pytest

from tercet_core.runtime.host import release_freed_memory


@pytest.fixture(autouse=True)
def _trim_heap():
    """A model that an earlier test loaded in this process leaves gigabytes in its heap."""
    release_freed_memory()
