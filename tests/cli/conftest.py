import pytest
import yaml

from support.processes import SMOL
from tercet_core.models.files import fetch_model


@pytest.fixture(scope="session")
def smol_folder():
    return fetch_model(SMOL, weights=True)


@pytest.fixture
def manifest(tmp_path):
    def write(source=SMOL.source, **spec):
        pool = {
            "apiVersion": "tercet.dev/v1alpha1",
            "kind": "InferencePool",
            "metadata": {"name": "test"},
            "spec": {"models": [{"name": "smol", "source": str(source)}], **spec},
        }
        (tmp_path / "pool.yaml").write_text(yaml.safe_dump(pool))
        return tmp_path / "pool.yaml"

    return write
