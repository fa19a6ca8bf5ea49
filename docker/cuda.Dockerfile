# docker build -f docker/cuda.Dockerfile -t llm-cuda .
# Run it with the options in docs/parallelism.md. torch's wheels bring CUDA and NCCL; the host brings the driver.
FROM python:3.11-slim-bookworm

# torch.compile needs a compiler, and NCCL these libraries to use InfiniBand.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

ARG TORCH_INDEX=https://download.pytorch.org/whl/cu130
RUN --mount=type=bind,target=/source sh /source/docker/install.sh /source /opt/llm "$TORCH_INDEX"

ENV PATH=/opt/llm/bin:$PATH NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Seconds that torchrun leaves for the last save.
ENV TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280
WORKDIR /workspace
CMD ["llm", "--help"]
