ARG PYTHON_IMAGE=python:3.11-slim

FROM ${PYTHON_IMAGE} AS base
# HOME is /tmp because pods have a read-only root. USER is for libraries that look up the user's
# name, which fails when a cluster picks a UID of its own.
ENV HOME=/tmp USER=autostage PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore

FROM base AS requirements
COPY pyproject.toml /source/
COPY scripts/requirements.py /source/scripts/
RUN python /source/scripts/requirements.py /requirements

FROM base AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM base AS operator
RUN --mount=from=requirements,source=/requirements,target=/requirements pip install -r /requirements/operator.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
USER 65532:65532
CMD ["python", "-m", "autostage.operator"]

# torch brings CUDA and NCCL with it; the node supplies the driver.
FROM base AS runtime
# NCCL loads the verbs libraries for InfiniBand and RoCE, and falls back to TCP without them.
# torch.compile builds its CPU kernels, and Triton its launchers, with g++ and gcc.
RUN apt-get update && apt-get install -y --no-install-recommends g++ libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
# CUDA 13 needs driver 580 or newer, and Turing or a later GPU. 12.6 needs driver 525, and lacks Blackwell.
ARG CUDA_VERSION=13.0
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl
RUN --mount=from=requirements,source=/requirements,target=/requirements \
    pip install -r /requirements/torch.txt --index-url "${TORCH_INDEX_URL}/cu$(echo "${CUDA_VERSION}" | tr -d .)"
RUN --mount=from=requirements,source=/requirements,target=/requirements pip install -r /requirements/runtime.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-deps /wheel/*.whl
# Some clusters mount the driver under /usr/local/nvidia. NVIDIA_VISIBLE_DEVICES is left to the device
# plugin: set here, it would show every GPU to a pod that asked for none.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=${PATH}:/usr/local/nvidia/bin
# torch would compile Triton kernels for some bmm shapes, even in a job that is not to be compiled.
ENV TORCH_DISABLE_NATIVE_JIT=1
USER 65532:65532
CMD ["python", "-m", "autostage.runtime.pod", "--help"]
