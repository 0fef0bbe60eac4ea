# Targets: cpu (the default), cuda and loadtest. EXTRAS=hf,s3 adds support for imported checkpoints.
ARG PYTHON=python:3.11-slim-bookworm

FROM ${PYTHON} AS source
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_CONSTRAINT=/source/constraints.txt
ENV PATH=/opt/espalier/bin:$PATH
RUN python -m venv /opt/espalier
WORKDIR /source
COPY constraints.txt ./

# torch has a layer of its own, so that a change to the source does not download it again.
FROM source AS build-cpu
RUN pip install --no-deps --index-url https://download.pytorch.org/whl/cpu torch
COPY pyproject.toml README.md LICENSE ./
COPY service service
ARG EXTRAS=s3
RUN pip install ".[${EXTRAS}]"

FROM source AS build-cuda
# torch brings the CUDA libraries and Triton. Its default build needs a CUDA 13 driver, 580 or later. For an
# older one, name another build's index: --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cu126
ARG TORCH_INDEX=
RUN pip install --no-deps ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch && pip install torch
COPY pyproject.toml README.md LICENSE ./
COPY service service
ARG EXTRAS=s3
RUN pip install ".[${EXTRAS}]"

FROM build-cpu AS build-loadtest
RUN pip install ".[loadtest]"

# Only /data, /demo, /cache and /tmp are written. A new volume takes its owner from these folders.
FROM ${PYTHON} AS runtime
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /cache espalier \
    && install -d -o espalier -g espalier /data /demo /cache
ENV PATH=/opt/espalier/bin:$PATH
ENV HOME=/cache NUMBA_CACHE_DIR=/cache/numba ESPALIER_DATA_DIR=/data ESPALIER_HOST=0.0.0.0
USER 10001:10001
WORKDIR /data
EXPOSE 8080 50051
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["espalier", "probe"]
ENTRYPOINT ["espalier"]
CMD ["serve"]

FROM runtime AS loadtest
COPY --from=build-loadtest /opt/espalier /opt/espalier
WORKDIR /srv
COPY loadtest loadtest
HEALTHCHECK NONE
ENTRYPOINT ["locust", "--locustfile", "loadtest/locustfile.py"]
CMD []

FROM runtime AS cuda
USER root
# Triton compiles a small C launcher for each kernel.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists
USER 10001:10001
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-cuda /opt/espalier /opt/espalier

FROM runtime AS cpu
COPY --from=build-cpu /opt/espalier /opt/espalier
