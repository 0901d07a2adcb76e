"""Where the repository and its test environments are."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
VENVS = Path(os.environ.get("OMNICTL_TEST_VENVS", ROOT / ".venvs")).resolve()
