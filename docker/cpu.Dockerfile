# docker build -f docker/cpu.Dockerfile -t llm-cpu .
FROM python:3.11-slim-bookworm

# torch.compile needs a compiler.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN --mount=type=bind,target=/source sh /source/docker/install.sh /source /opt/llm "$TORCH_INDEX"

ENV PATH=/opt/llm/bin:$PATH
# Seconds that torchrun leaves for the last save.
ENV TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280
WORKDIR /workspace
CMD ["llm", "--help"]
