"""Makes scripts/templates importable, without putting its neighbours on the path."""

import importlib.util
import sys
from pathlib import Path

if "templates" not in sys.modules:
    path = Path(__file__).parents[3] / "scripts" / "templates" / "__init__.py"
    spec = importlib.util.spec_from_file_location("templates", path)
    sys.modules["templates"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["templates"])
