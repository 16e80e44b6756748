# `docker compose up --wait` needs no step before it. docs/compose.md is the manual.
name: outrigger

x-build: &build
  context: .
  network: ${BUILD_NETWORK:-default}
  # Each is passed only if it is set. The defaults are in the Dockerfile.
  args: [CARGO_PROFILE, RUST_IMAGE, DEBIAN_IMAGE, POSTGRES_MAJOR]

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-traces: &traces
  OTEL_EXPORTER_OTLP_ENDPOINT:
  OTEL_TRACES_SAMPLER:
  OTEL_TRACES_SAMPLER_ARG:

# The CLI with the scripts of compose/. `password`, which starts first, builds the image.
x-tool: &tool
  <<: *confined
  image: outrigger-compose:${OUTRIGGER_TAG:-local}
  pull_policy: never

x-service: &service
  <<: *confined
  pull_policy: never
  command: [--config, /etc/outrigger/config.toml]
  restart: unless-stopped
  # More than stop.drain_timeout.
  stop_grace_period: 30s
  depends_on:
    migrate: {condition: service_completed_successfully}

x-health: &health
  interval: 3s
  timeout: 5s
  retries: 5
  start_period: 2m

x-archive: &archive
  <<: *tool
  profiles: [tools]
  environment: [OUTRIGGER_BACKUP_PASSPHRASE]
  networks: [database]
  # The engine would keep a copy of stdout.
  logging: {driver: none}
  volumes:
    - password:/password:ro
    - deployment:/deployment
    - control:/deployment/control
    - worker-ingress:/deployment/worker-ingress
    - node-edge:/deployment/node-edge
    - watch:/deployment/watch
    # Room for the file, until --rm.
    - /var/lib/outrigger

services:
  password:
    <<: *tool
    build: {<<: *build, target: compose}
    entrypoint: [/compose/password]
    network_mode: none
    volumes: ["password:/password"]

  postgres:
    <<: *confined
    image: ${POSTGRES_IMAGE:-postgres:17-trixie}
    user: postgres
    # To read its password.
    group_add: ["65532"]
    environment:
      POSTGRES_DB: outrigger
      POSTGRES_PASSWORD_FILE: /password/postgres
    networks: [database]
    volumes: ["postgres:/var/lib/postgresql/data", "password:/password:ro"]
    tmpfs: ["/tmp:mode=1777", "/var/run/postgresql:mode=1777"]
    shm_size: 256m
    restart: unless-stopped
    stop_grace_period: 1m
    # Over TCP, since the server that makes the database listens only on a socket.
    healthcheck: {<<: *health, test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]}
    depends_on:
      password: {condition: service_completed_successfully}

  init:
    <<: *tool
    entrypoint: [/compose/init]
    environment:
      OUTRIGGER_DOMAIN: ${OUTRIGGER_DOMAIN:-localhost}
    network_mode: none
    volumes:
      - password:/password:ro
      - deployment:/deployment
      - control:/deployment/control
      - worker-ingress:/deployment/worker-ingress
      - node-edge:/deployment/node-edge
      - watch:/deployment/watch
    depends_on:
      password: {condition: service_completed_successfully}

  migrate:
    <<: *tool
    command: [migrate, --config, /deployment/migrate.toml]
    networks: [database]
    volumes:
      - deployment:/deployment:ro
      - control:/deployment/control:ro
      - worker-ingress:/deployment/worker-ingress:ro
      - watch:/deployment/watch:ro
    depends_on:
      init: {condition: service_completed_successfully}
      postgres: {condition: service_healthy}

  control:
    <<: *service
    image: outrigger-control:${OUTRIGGER_TAG:-local}
    build: {<<: *build, target: control}
    environment:
      <<: *traces
      OUTRIGGER_CONTROL__ADMIN__LISTEN: 0.0.0.0:7490
      OUTRIGGER_CONTROL__PEERS__WORKER_INGRESS: worker-ingress:7401
      OUTRIGGER_CONTROL__PEERS__NODE_EDGE: node-edge:7402
      OUTRIGGER_CONTROL__PEERS__WATCH: watch:7403
    networks: [services, database]
    ports: ["${OUTRIGGER_BIND:-127.0.0.1}:7400:7400", "${OUTRIGGER_BIND:-127.0.0.1}:7480:7480"]
    volumes: ["control:/etc/outrigger:ro"]
    healthcheck: {<<: *health, test: [CMD, readyz, "7490"]}

  worker-ingress:
    <<: *service
    image: outrigger-worker-ingress:${OUTRIGGER_TAG:-local}
    build: {<<: *build, target: worker-ingress}
    environment:
      <<: *traces
      OUTRIGGER_WORKER_INGRESS__ADMIN__LISTEN: 0.0.0.0:7491
      OUTRIGGER_WORKER_INGRESS__CONTROL__ADDRESS: control:7400
    networks: [services, database]
    ports: ["${OUTRIGGER_BIND:-127.0.0.1}:7401:7401"]
    volumes: ["worker-ingress:/etc/outrigger:ro"]
    healthcheck: {<<: *health, test: [CMD, readyz, "7491"]}

  node-edge:
    <<: *service
    image: outrigger-node-edge:${OUTRIGGER_TAG:-local}
    build: {<<: *build, target: node-edge}
    environment:
      <<: *traces
      OUTRIGGER_NODE_EDGE__ADMIN__LISTEN: 0.0.0.0:7492
      OUTRIGGER_NODE_EDGE__CONTROL__ADDRESS: control:7400
      OUTRIGGER_NODE_EDGE__WATCH__ADDRESS: watch:7403
    networks: [services]
    ports: ["${OUTRIGGER_BIND:-127.0.0.1}:7402:7402", "${OUTRIGGER_BIND:-127.0.0.1}:7481:7481"]
    volumes: ["node-edge:/etc/outrigger:ro"]
    healthcheck: {<<: *health, test: [CMD, readyz, "7492"]}

  watch:
    <<: *service
    image: outrigger-watch:${OUTRIGGER_TAG:-local}
    build: {<<: *build, target: watch}
    environment:
      <<: *traces
      OUTRIGGER_WATCH__ADMIN__LISTEN: 0.0.0.0:7493
      OUTRIGGER_WATCH__CONTROL__ADDRESS: control:7400
    networks: [services, database]
    ports: ["${OUTRIGGER_BIND:-127.0.0.1}:7403:7403"]
    volumes: ["watch:/etc/outrigger:ro"]
    tmpfs: ["/tmp:mode=1777"]
    healthcheck: {<<: *health, test: [CMD, readyz, "7493"]}

  enrol:
    <<: *tool
    entrypoint: [/compose/enrol]
    networks: [services]
    volumes: ["deployment:/deployment:ro", "agent:/agent:ro", "join:/join"]
    depends_on:
      control: {condition: service_healthy}

  uplink:
    <<: *tool
    entrypoint: [/compose/uplink]
    networks: [services]
    volumes: ["uplink:/uplink"]
    restart: unless-stopped
    depends_on:
      control: {condition: service_healthy}
      worker-ingress: {condition: service_healthy}
      node-edge: {condition: service_healthy}

  agent:
    <<: *confined
    image: outrigger-compose-agent:${OUTRIGGER_TAG:-local}
    build: {<<: *build, target: compose-agent}
    pull_policy: never
    command:
      - --dir=/var/lib/outrigger/keys
      - --join-file=/join/token
      - --name=local
      - --allow=${OUTRIGGER_AGENT_ALLOW:-127.0.0.0/8:*}
    environment: *traces
    hostname: local
    # To reap what jobs leave behind.
    init: true
    networks: [site]
    extra_hosts: ["${OUTRIGGER_DOMAIN:-localhost}:127.0.0.1", "collector:127.0.0.1"]
    volumes: ["agent:/var/lib/outrigger", "join:/join:ro", "uplink:/uplink:ro"]
    tmpfs: ["/tmp:mode=1777,exec"]
    restart: unless-stopped
    stop_grace_period: 30s
    # It listens on nothing, so this says only that it has joined.
    healthcheck: {<<: *health, test: [CMD, test, -e, keys/machine.json]}
    depends_on:
      enrol: {condition: service_completed_successfully}
      uplink: {condition: service_started}

  cli:
    <<: *tool
    profiles: [tools]
    environment: *traces
    networks: [services]
    volumes: ["deployment:/deployment:ro"]
    # `run` keeps here the output of an attempt that may be made again.
    tmpfs: ["/tmp:mode=1777"]
    # It prints tokens.
    logging: {driver: none}

  backup:
    <<: *archive
    entrypoint: [/compose/backup]

  restore:
    <<: *archive
    entrypoint: [/compose/restore]
    tmpfs: ["/tmp:mode=1777"]
    depends_on:
      postgres: {condition: service_healthy}

  collector:
    <<: *confined
    profiles: [telemetry]
    image: ${COLLECTOR_IMAGE:-otel/opentelemetry-collector:0.135.0}
    command: [--config=/monitoring/collector.yaml]
    networks: [services]
    # This and Prometheus ask for no credentials, so OUTRIGGER_BIND does not open them.
    ports: ["127.0.0.1:4317:4317"]
    volumes: ["./monitoring:/monitoring:ro"]
    restart: unless-stopped

  prometheus:
    <<: *confined
    profiles: [telemetry]
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    command: [--config.file=/monitoring/prometheus.yaml, --storage.tsdb.path=/prometheus]
    networks: [services]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./monitoring:/monitoring:ro", "prometheus:/prometheus"]
    restart: unless-stopped
    healthcheck: {<<: *health, test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]}

networks:
  services:
  database: {internal: true}
  # The agent is alone here, and publishes nothing.
  site:

volumes:
  postgres:
  password:
  # The CA's key, the first owner's token and the logins for migrate. No service mounts it.
  deployment:
  control:
  worker-ingress:
  node-edge:
  watch:
  agent:
  join:
  uplink:
  prometheus:
