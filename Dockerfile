# One image for each target: control, worker-ingress, node-edge, watch, operator, agent and cli.
#
#   docker build --target control --tag outrigger/control .

# Both must be of one Debian release, since the binaries link its C library.
ARG RUST_IMAGE=rust:1.95-slim-trixie
ARG DEBIAN_IMAGE=debian:trixie-slim

FROM ${RUST_IMAGE} AS chef
RUN cargo install cargo-chef --version 0.1.78 --locked --debug --root /usr/local
WORKDIR /src

# The recipe changes only with a manifest, so the dependencies' layer outlives other edits.
FROM chef AS recipe
COPY . .
RUN cargo chef prepare --recipe-path /recipe.json

FROM chef AS build
ARG CARGO_PROFILE=release
ARG PACKAGES="-p outrigger -p outrigger-agent -p outrigger-operator \
  -p outrigger-control -p outrigger-worker-ingress -p outrigger-node-edge -p outrigger-watch"
ENV CARGO_INCREMENTAL=0
COPY --from=recipe /recipe.json /
RUN cargo chef cook --recipe-path /recipe.json --locked --profile "$CARGO_PROFILE" $PACKAGES
COPY . .
RUN cargo build --locked --profile "$CARGO_PROFILE" $PACKAGES \
 && mkdir /out \
 && find target -mindepth 2 -maxdepth 2 -type f -executable -name 'outrigger*' -exec cp -t /out {} + \
 && rm -rf target

FROM ${DEBIAN_IMAGE} AS base
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates \
 && rm -rf /var/lib/apt/lists/* \
 && groupadd --gid 65532 outrigger \
 && useradd --uid 65532 --gid 65532 --no-log-init --home-dir /var/lib/outrigger outrigger \
 && install -d -o 65532 -g 65532 -m 700 /var/lib/outrigger
WORKDIR /var/lib/outrigger
USER 65532:65532

FROM base AS service
COPY compose/readyz /usr/local/bin/

FROM service AS control
COPY --from=build /out/outrigger-control /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/outrigger-control"]

FROM service AS worker-ingress
COPY --from=build /out/outrigger-worker-ingress /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/outrigger-worker-ingress"]

FROM service AS node-edge
COPY --from=build /out/outrigger-node-edge /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/outrigger-node-edge"]

FROM service AS watch
COPY --from=build /out/outrigger-watch /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/outrigger-watch"]

FROM base AS operator
COPY --from=build /out/outrigger-operator /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/outrigger-operator"]

FROM base AS agent
# For architectures whose source is a repository.
USER root
RUN apt-get update \
 && apt-get install -y --no-install-recommends git openssh-client \
 && rm -rf /var/lib/apt/lists/*
USER 65532:65532
COPY --from=build /out/outrigger-agent /usr/local/bin/
# After SIGTERM it would leave its jobs to the next agent, and they end with the container.
STOPSIGNAL SIGINT
ENTRYPOINT ["/usr/local/bin/outrigger-agent"]

FROM base AS cli
# pg_dump refuses a server that is newer than itself.
ARG POSTGRES_MAJOR=17
USER root
RUN apt-get update \
 && apt-get install -y --no-install-recommends "postgresql-client-$POSTGRES_MAJOR" \
 && rm -rf /var/lib/apt/lists/*
USER 65532:65532
COPY --from=build /out/outrigger /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/outrigger"]

# The rest is only for compose.yaml.
FROM agent AS compose-agent
USER root
RUN apt-get update \
 && apt-get install -y --no-install-recommends socat \
 && rm -rf /var/lib/apt/lists/*
USER 65532:65532
COPY compose/agent /compose/
ENTRYPOINT ["/compose/agent"]

# A new volume takes the owner and the mode of the directory that it is mounted on.
FROM cli AS compose
USER root
RUN apt-get update \
 && apt-get install -y --no-install-recommends socat \
 && rm -rf /var/lib/apt/lists/* \
 && install -d -o 65532 -g 65532 -m 750 /password \
 && install -d -o 65532 -g 65532 -m 700 /join /uplink /deployment \
      /deployment/control /deployment/worker-ingress /deployment/node-edge /deployment/watch
USER 65532:65532
COPY compose /compose
ENV OUTRIGGER_CONFIG=/compose/cli.toml
