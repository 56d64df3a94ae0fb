# From the repository's root:  docker build -f deploy/Dockerfile --target cpu -t facedex:cpu .   (or cuda)
FROM python:3.14-slim AS base

# KubeRay's probes call wget.
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

# The usual torch wheel carries CUDA. For a smaller CPU image, give the address of PyTorch's CPU wheel index.
ARG TORCH_INDEX=""
WORKDIR /source
COPY pyproject.toml constraints.txt README.md facedex.py ./
COPY deploy/typing deploy/typing
COPY schemas schemas
COPY index index
COPY workers workers
COPY flows flows
RUN if [ -n "$TORCH_INDEX" ]; then \
        pip install --no-cache-dir --constraint constraints.txt --index-url "$TORCH_INDEX" torch torchvision; \
    fi && pip install --no-cache-dir --constraint constraints.txt ".[demo]" "ray[default]"
COPY --chmod=755 deploy/joined /usr/local/bin/

# Without ray_bootstrap_config.yaml, a Ray head asks the cloud metadata address where it is running.
RUN useradd --create-home --uid 10001 facedex && echo '{}' > /home/facedex/ray_bootstrap_config.yaml
USER 10001
WORKDIR /home/facedex
# facedex sets these for itself. `ray` and `prefect` are also started directly.
ENV DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    OPENVINO_TELEMETRY_OPTOUT=1 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled
CMD ["facedex", "serve", "--host", "0.0.0.0"]

FROM base AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM base AS cpu
ENV FACEDEX_DEVICE=cpu
