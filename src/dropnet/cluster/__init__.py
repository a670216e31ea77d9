"""`dropnet tag --ray`: one job on the machines of a Ray cluster."""

import os

# Ray reads these when it is imported.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
# Else, under `uv run`, Ray copies the current folder to the nodes, with its images and secrets.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
os.environ.setdefault("RAY_DATA_LOG_LEVEL", "CRITICAL")  # We report a failure once, in plain words.
# Else each job prints an error about its actors' arguments, which Ray Data does keep alive.
# The price is one line from Ray, which announces the level before it applies it.
os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
