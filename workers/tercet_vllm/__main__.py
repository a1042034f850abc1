"""`python3 FOLDER/tercet_vllm vllm serve ...` starts vLLM so that it can import this package.

A pod's `env` could not do that, because it would replace any PYTHONPATH that the image sets.
"""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = folder = str(Path(__file__).parent.parent)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))

    from tercet_vllm.launcher import launch

    sys.exit(launch(sys.argv[1:]))
