from contextlib import suppress

import pytest

from support.processes import SMOL
from tercet_core.errors import ModelNotFoundError
from tercet_core.models.files import fetch_model


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Once, before the test processes start, so that none of them finds half a download."""
    with suppress(ModelNotFoundError):  # The tests that need the model will say why.
        fetch_model(SMOL, weights=True)
