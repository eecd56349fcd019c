# The controller, the kubelet plugin, and the libraries that the plugin gives to pods. From the repository's root:
#
#     docker build --file kubernetes/Dockerfile --tag REGISTRY/gpupool .
#
# This stage's glibc sets the oldest that a pod's image may have.
FROM rust:1.95-slim-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3
WORKDIR /source
# Dockerfile.dockerignore lists what this takes.
COPY . .
RUN packages="gpupool-kubernetes gpupool-client gpupool-mathclient gpupool-nvml gpupool-collectives gpupool-runtime" \
    && python3 scripts/stage.py --release --prefix /opt/gpupool $(printf -- '--package=%s ' $packages) \
    && python3 scripts/notices.py $packages > /opt/gpupool/NOTICES
COPY LICENSE-APACHE LICENSE-MIT /opt/gpupool/

FROM debian:bookworm-slim
COPY --from=build /opt/gpupool /opt/gpupool
ENV PATH=/opt/gpupool/bin:$PATH
USER 65534
ENTRYPOINT ["gpupool-kubernetes"]
