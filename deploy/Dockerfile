# From the repository's root:
#   docker build -f deploy/Dockerfile -t ckptfs .
#   docker build -f deploy/Dockerfile -t trainer --build-arg BASE=your-training-image .
# BASE is any Debian or Ubuntu image whose python3 is 3.11 or newer and has venv and its headers.
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev pkg-config libfuse3-dev
WORKDIR /src
COPY pyproject.toml MANIFEST.in README.md LICENSE ./
COPY accel accel
COPY ckptfs ckptfs
COPY lifecycle lifecycle
COPY cli cli
# An environment of its own, so that the training code keeps its versions of numpy and boto3.
RUN python3 -m venv /opt/ckptfs && /opt/ckptfs/bin/pip install --no-cache-dir '.[azure,gcs,postgres]'

FROM ${BASE}
RUN apt-get update \
    && apt-get install -y --no-install-recommends fuse3 ca-certificates tini \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/ckptfs /opt/ckptfs
COPY deploy/ckptfs-heal-exec /usr/local/bin/
RUN ln -s /opt/ckptfs/bin/ckptfs /usr/local/bin/ckptfs
ENTRYPOINT ["tini", "--", "ckptfs"]
CMD ["--help"]
