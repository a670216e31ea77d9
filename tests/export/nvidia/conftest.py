from runners.conftest import (  # noqa: F401
    cache,
    job,
    nvidia_packages,
    stand_in_engine,
    stand_in_gpu,
    toy,
)
