# The image for deploy/k8s. It serves the etcd pods too, so there is only one to build.
#   docker build --tag safelaunch .
# BASE can be any image of Debian 12, Ubuntu 24.04 or newer with Python and pip, such as one with your libraries.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}
USER root
# torch.compile needs a compiler, Python's headers and openssl as it runs. NCCL needs the verbs libraries for RDMA.
# A bucket's client does not start without the system's certificates.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends \
      ca-certificates etcd-server g++ openssl libibverbs1 ibverbs-providers \
 && if [ ! -f "$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ]; then \
      apt-get install --yes --no-install-recommends python3-dev; \
    fi \
 && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /src/
COPY safelaunch /src/safelaunch
COPY launcher /src/launcher
COPY handlers /src/handlers
RUN PIP_BREAK_SYSTEM_PACKAGES=1 pip install --no-cache-dir numpy '/src[cloud,etcd,lightning]' && rm -rf /src
COPY examples /app/examples

USER 10001:10001
ENV HOME=/tmp USER=trainer
WORKDIR /tmp
# No init is needed: as process 1 the agent reaps orphans and handles signals.
ENTRYPOINT ["safelaunch"]
