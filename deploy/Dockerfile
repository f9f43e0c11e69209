# One image for routers and workers. From the repository's root:
#   docker build -f deploy/Dockerfile -t logitline .
#   docker build -f deploy/Dockerfile -t logitline:cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM python:3.11-slim AS cpu
# torch's default wheel brings gigabytes of CUDA libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt /src/
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir --index-url "$TORCH_INDEX" -c /src/constraints.txt torch
ENV EXTRAS=""

FROM python:3.11-slim AS cuda
# Triton compiles a launcher for its kernels when a worker starts.
COPY constraints.txt /src/
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir -c /src/constraints.txt torch
ENV EXTRAS="[cuda]"
# GKE mounts the driver here without telling the linker. Triton looks for libcuda along this path too.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${DEVICE}
COPY pyproject.toml README.md LICENSE /src/
COPY protocol /src/protocol
COPY router /src/router
COPY worker /src/worker
RUN pip install --no-cache-dir -c /src/constraints.txt "/src${EXTRAS}" \
    && useradd --uid 10001 --home-dir /cache --create-home logitline

# Models and compiled kernels are kept under the home folder.
USER 10001
ENV HOME=/cache XDG_CACHE_HOME=/cache
WORKDIR /cache
VOLUME /cache

EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=15s --start-period=10m CMD ["logitline", "status"]
ENTRYPOINT ["logitline"]
CMD ["serve", "--host", "0.0.0.0"]
