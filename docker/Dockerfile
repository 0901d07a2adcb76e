# Adds omnictl to an engine's official image. From the repository's root:
#   docker build -f docker/Dockerfile --target vllm -t omnictl:vllm .
# Targets: vllm, vllm-omni, sglang, sglang-omni, and cpu for a gateway, a trainer or the embedded engine.
ARG VLLM_IMAGE=vllm/vllm-openai:v0.32.0
ARG VLLM_OMNI_IMAGE=vllm/vllm-omni:v0.32.0
ARG SGLANG_IMAGE=lmsysorg/sglang:v0.5.22
ARG SGLANG_OMNI_IMAGE=lmsysorg/sglang-omni:dev
ARG PYTHON_IMAGE=python:3.12-slim

FROM ${PYTHON_IMAGE} AS wheel
WORKDIR /src
COPY pyproject.toml README.md ./
COPY omnictl omnictl
COPY services services
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

# Each engine's extra holds the versions that omnictl supports. An image that has one of them keeps it.
FROM ${VLLM_IMAGE} AS vllm
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    python3 -m pip install --no-cache-dir "$(echo /wheel/*.whl)[vllm,otel]"
ENTRYPOINT []

FROM ${VLLM_OMNI_IMAGE} AS vllm-omni
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    python3 -m pip install --no-cache-dir "$(echo /wheel/*.whl)[vllm-omni,otel]"
ENTRYPOINT []

FROM ${SGLANG_IMAGE} AS sglang
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    python3 -m pip install --no-cache-dir "$(echo /wheel/*.whl)[sglang,otel]"
ENTRYPOINT []

FROM ${SGLANG_OMNI_IMAGE} AS sglang-omni
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    python3 -m pip install --no-cache-dir "$(echo /wheel/*.whl)[sglang-omni,otel]"
ENTRYPOINT []

FROM ${PYTHON_IMAGE} AS cpu
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    python3 -m pip install --no-cache-dir "$(echo /wheel/*.whl)[transformers,otel]" \
    && useradd --create-home --uid 1000 omnictl \
    && install --directory --owner omnictl /home/omnictl/.cache
USER 1000
WORKDIR /home/omnictl
COPY docker/trainer.py ./
CMD ["omnictl", "--help"]
