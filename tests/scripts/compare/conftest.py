"""Makes scripts/compare importable, without putting its neighbours on the path to shadow folders of tests."""

import importlib.util
import sys
from pathlib import Path

if "compare" not in sys.modules:
    path = Path(__file__).parents[3] / "scripts" / "compare" / "__init__.py"
    spec = importlib.util.spec_from_file_location("compare", path)
    sys.modules["compare"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["compare"])
