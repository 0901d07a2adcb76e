"""Importing this switches off the libraries' usage reports, keeps them to few threads, and speeds up imports."""

import gc
import os

for name, value in {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TOKENIZERS_PARALLELISM": "false",
    "VLLM_NO_USAGE_STATS": "1",
}.items():
    os.environ.setdefault(name, value)

# At the default threshold, collecting garbage takes a sixth of the time of importing torch and transformers.
gc.set_threshold(100_000, 10, 10)
