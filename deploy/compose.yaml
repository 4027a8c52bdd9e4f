# A whole cluster on one machine, with two nodes of CPU slots. docs/cluster/deploy.md says how to start it.
name: elastrain

x-container: &container
  restart: unless-stopped
  logging:
    options: {max-size: 20m, max-file: "5"}

x-checks: &checks
  interval: 20s
  timeout: 10s
  start_period: 1m

x-elastrain: &elastrain
  <<: *container
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true

x-environment: &environment
  ELASTRAIN_ADDRESS: job-manager:7410
  ELASTRAIN_LOG_FORMAT: json
  OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318

x-service-environment: &service-environment
  <<: *environment
  ELASTRAIN_NATS_URL: tls://${NATS_TOKEN:?run deploy/make_secrets.py}@nats:4222
  ELASTRAIN_SERVICE_TOKEN: ${ELASTRAIN_SERVICE_TOKEN:?run deploy/make_secrets.py}
  ELASTRAIN_TLS_DIR: /etc/elastrain/tls

x-service: &service
  <<: *elastrain
  environment: *service-environment
  depends_on:
    job-manager: {condition: service_healthy}
  networks: [control]
  cap_drop: [ALL]
  volumes:
    - &certificates ./secrets/tls:/etc/elastrain/tls:ro

# Jobs run in here, so a node has no certificate, and no way to the database, NATS or Prometheus.
x-node: &node
  <<: *elastrain
  user: root
  environment:
    <<: *environment
    ELASTRAIN_JOIN_TOKEN: ${ELASTRAIN_JOIN_TOKEN:?run deploy/make_secrets.py}
  depends_on:
    job-manager: {condition: service_healthy}
  networks: [nodes]
  shm_size: 2gb
  # Its jobs have 30 s to save, and then it sends their files.
  stop_grace_period: 2m

services:
  job-manager:
    <<: *service
    command: [serve, job-manager, --listen, "0.0.0.0:7410", --dashboard-port, "7414"]
    environment:
      <<: *service-environment
      ELASTRAIN_ADMIN_TOKEN: ${ELASTRAIN_ADMIN_TOKEN:?run deploy/make_secrets.py}
      ELASTRAIN_JOIN_TOKEN: ${ELASTRAIN_JOIN_TOKEN:?run deploy/make_secrets.py}
      ELASTRAIN_SECRETS_KEY: ${ELASTRAIN_SECRETS_KEY:?run deploy/make_secrets.py}
      ELASTRAIN_DATABASE_URL: postgresql://elastrain:${POSTGRES_PASSWORD:?run deploy/make_secrets.py}@postgres:5432/elastrain
    depends_on:
      postgres: {condition: service_healthy}
    networks: [control, nodes]
    ports: ["${PUBLISH_ON:-127.0.0.1}:7410:7410", "${PUBLISH_ON:-127.0.0.1}:7414:7414", "${PUBLISH_ON:-127.0.0.1}:7416:7416"]
    volumes: ["./secrets/authority:/etc/elastrain/tls:ro", "job-manager:/var/lib/elastrain"]
    healthcheck: {<<: *checks, test: [CMD, elastrain, health, "127.0.0.1:7410"]}

  gpu-expander:
    <<: *service
    command: [serve, gpu-expander, --listen, "0.0.0.0:7411", --mem-controller, "mem-controller:7412"]
    depends_on:
      job-manager: {condition: service_healthy}
      # Without it, a job that asks for a share of a device gets all of it.
      mem-controller: {condition: service_healthy}
    healthcheck: {<<: *checks, test: [CMD, elastrain, health, "127.0.0.1:7411"]}

  mem-controller:
    <<: *service
    command: [serve, mem-controller, --listen, "0.0.0.0:7412"]
    healthcheck: {<<: *checks, test: [CMD, elastrain, health, "127.0.0.1:7412"]}

  planner:
    <<: *service
    command: [serve, planner, --listen, "0.0.0.0:7413"]
    healthcheck: {<<: *checks, test: [CMD, elastrain, health, "127.0.0.1:7413"]}

  node-1:
    <<: *node
    command: [serve, node, --name, node-1, --isolate-users, --stop-workers, --slots, "2", --slot-memory, 2GiB]
    volumes: ["node-1:/var/lib/elastrain"]
    healthcheck: {<<: *checks, test: [CMD, elastrain, health, --node, node-1]}

  node-2:
    <<: *node
    command: [serve, node, --name, node-2, --isolate-users, --stop-workers, --slots, "2", --slot-memory, 2GiB]
    volumes: ["node-2:/var/lib/elastrain"]
    healthcheck: {<<: *checks, test: [CMD, elastrain, health, --node, node-2]}

  nats:
    <<: *container
    image: nats:2.10-alpine
    command: [nats-server, --config, /etc/elastrain/nats.conf, --addr, 0.0.0.0, --port, "4222", --store_dir, /var/lib/nats]
    environment:
      NATS_TOKEN: ${NATS_TOKEN:?run deploy/make_secrets.py}
    networks: [control]
    volumes: [*certificates, "./nats.conf:/etc/elastrain/nats.conf:ro", "nats:/var/lib/nats"]
    healthcheck: {<<: *checks, test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]}

  postgres:
    <<: *container
    image: postgres:15
    environment:
      POSTGRES_USER: elastrain
      POSTGRES_DB: elastrain
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run deploy/make_secrets.py}
    networks: [control]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck: {<<: *checks, test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, elastrain]}

  jaeger:
    <<: *container
    image: jaegertracing/all-in-one:1.62.0
    environment:
      COLLECTOR_OTLP_HTTP_HOST_PORT: 0.0.0.0:4318
      SPAN_STORAGE_TYPE: badger
      BADGER_EPHEMERAL: "false"
      BADGER_DIRECTORY_KEY: /tmp/badger/keys
      BADGER_DIRECTORY_VALUE: /tmp/badger/values
    networks: [control, nodes]
    ports: ["127.0.0.1:16686:16686", "127.0.0.1:4318:4318"]
    # The one folder that the image's account may write.
    volumes: ["jaeger:/tmp"]
    healthcheck: {<<: *checks, test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:14269/"]}

  prometheus:
    <<: *container
    image: prom/prometheus:v2.53.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    networks: [control]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - ./secrets/prometheus:/run/secrets:ro
      - prometheus:/prometheus
    healthcheck: {<<: *checks, test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]}

networks:
  control:
  nodes:

volumes:
  job-manager:
  node-1:
  node-2:
  nats:
  postgres:
  jaeger:
  prometheus:
