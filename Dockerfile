# Three targets: `cpu` (the default), `cuda` and `api`. See docs/operations/deployment.md.
ARG PYTHON_IMAGE=python:3.14-slim-trixie

FROM ${PYTHON_IMAGE} AS environment
ENV PATH=/opt/echosweep/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
RUN python -m venv /opt/echosweep
# Dependencies are installed before the source is copied, so that their layers stay cached.
COPY constraints.txt pyproject.toml ./

FROM environment AS wheel
COPY LICENSE README.md ./
COPY models models
COPY service service
COPY workers workers
RUN pip wheel --no-deps --wheel-dir /wheels .

FROM environment AS build-api
RUN pip install --constraint constraints.txt --group api
COPY --from=wheel /wheels /wheels
RUN pip install --no-deps /wheels/*.whl

FROM environment AS build
# An index for torch, such as PyTorch's index of CPU wheels. Without one, torch is installed with
# its CUDA libraries, which only the cuda target uses.
ARG TORCH_INDEX=""
RUN if [ -n "$TORCH_INDEX" ]; then \
        pip install --no-deps --index-url "$TORCH_INDEX" --constraint constraints.txt torch; \
    fi
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > requirements.txt \
    && pip install --constraint constraints.txt --requirement requirements.txt
COPY --from=wheel /wheels /wheels
RUN pip install --no-deps /wheels/*.whl && pip check

FROM ${PYTHON_IMAGE} AS runtime
# Numba's OpenMP threads need the system's libgomp. The base image omits the standard library's
# bytecode, which a read-only container would compile again in every process.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && python -m compileall -q -x "site-packages|/tests?/" "$(python -c "import sysconfig; print(sysconfig.get_path('stdlib'))")" \
    && groupadd --gid 10001 echosweep \
    && useradd --uid 10001 --gid 10001 --no-log-init --no-create-home --home-dir /tmp echosweep \
    && install --directory --owner 10001 --group 10001 /data
# The program writes only to /tmp and, with a directory store, to /data. Kernels are compiled at
# start-up, because they are specific to the CPU or GPU that runs them.
ENV PATH=/opt/echosweep/bin:$PATH \
    HOME=/tmp \
    NUMBA_CACHE_DIR=/tmp/numba \
    TRITON_CACHE_DIR=/tmp/triton \
    ECHOSWEEP_HOST=0.0.0.0 \
    ECHOSWEEP_STORE=/data
WORKDIR /data
EXPOSE 8000
ENTRYPOINT ["echosweep"]
CMD ["serve"]

# This target has no torch, so it runs only `serve` with ECHOSWEEP_REDIS_URL set.
FROM runtime AS api
COPY --from=build-api /opt/echosweep /opt/echosweep
USER 10001:10001

FROM runtime AS cuda
# Triton compiles a C launcher at run time. The CUDA libraries are dependencies of torch.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/echosweep /opt/echosweep
# Some clusters mount the driver in this directory without adding it to the library search path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
RUN python -c "import torch; assert torch.version.cuda, 'TORCH_INDEX provided a torch without CUDA'"

FROM runtime AS cpu
COPY --from=build /opt/echosweep /opt/echosweep
USER 10001:10001
