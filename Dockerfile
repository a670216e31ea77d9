# docker build --target cpu -t dropnet .
# docker build --target gpu -t dropnet:gpu .
# --build-arg EXTRAS=heic,detect adds extras.
# --build-arg DROPNET_OPEN_ONLY=1 leaves out the models that are for research only.
# --build-arg PARQUET=1 keeps pyarrow in the cpu image, for commands that read or write Parquet.

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PIP_ROOT_USER_ACTION=ignore \
    BENTOML_HOME=/tmp/bentoml \
    DROPNET_CACHE=/cache \
    HF_HOME=/cache/huggingface
RUN useradd --uid 10001 --no-create-home dropnet && install -d -o dropnet /cache
EXPOSE 3000
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 3000); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["dropnet"]

# The Python packages bring the CUDA libraries, and NVIDIA's container toolkit brings the driver.
FROM base AS gpu
ARG EXTRAS=""
ARG DROPNET_OPEN_ONLY=""
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    DROPNET_DEVICE=cuda
# onnxruntime and onnxruntime-gpu own the same files, so only the second may stay. It is put back at
# the version whose CUDA libraries are installed. TensorRT's libraries come from NVIDIA's own index.
RUN --mount=type=bind,target=/source \
    pip install "/source[serve,cuda,tensorrt${EXTRAS:+,$EXTRAS}]" \
    && version=$(python -c "from importlib.metadata import version; print(version('onnxruntime-gpu'))") \
    && pip uninstall -y onnxruntime \
    && pip install --force-reinstall --no-deps "onnxruntime-gpu==$version"
USER 10001
CMD ["serve", "--host", "0.0.0.0"]

# It comes last, so that it is the default.
FROM base AS cpu
ARG EXTRAS=""
ARG DROPNET_OPEN_ONLY=""
ARG PARQUET=""
# Serving needs neither Arrow, nor ONNX Runtime's library for C programs, nor NumPy's tests.
RUN --mount=type=bind,target=/source \
    pip install "/source[serve${EXTRAS:+,$EXTRAS}]" \
    && if [ "${PARQUET:-0}" = 0 ]; then pip uninstall -y pyarrow; fi \
    && cd "$(python -c "import sysconfig; print(sysconfig.get_path('platlib'))")" \
    && rm -f onnxruntime/capi/libonnxruntime.so.* \
    && find numpy -type d -name tests -prune -exec rm -r {} +
USER 10001
CMD ["serve", "--host", "0.0.0.0"]
