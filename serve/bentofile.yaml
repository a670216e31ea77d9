# From the repository's root:
#   pip wheel --no-deps --wheel-dir serve/wheels .
#   cd serve && bentoml build
service: "service:service"
# Without this list, BentoML packs the whole folder, .env included.
include:
  - /service.py
  - /wheels/dropnet-*.whl
envs:
  - name: BENTOML_DO_NOT_TRACK
    value: "true"
