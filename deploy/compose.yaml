# The four services, one node with CPU slots, NATS and Jaeger. docs/cluster.md says how to start it.
name: elastrain

x-tracing: &tracing
  OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318

x-service-environment: &service-environment
  <<: *tracing
  ELASTRAIN_ADDRESS: job-manager:7410
  ELASTRAIN_NATS_URL: nats://${NATS_TOKEN:?set it in deploy/.env}@nats:4222
  ELASTRAIN_SERVICE_TOKEN: ${ELASTRAIN_SERVICE_TOKEN:?set it in deploy/.env}

x-elastrain: &elastrain
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true
  restart: unless-stopped

services:
  job-manager:
    <<: *elastrain
    command: [serve, job-manager, --listen, "0.0.0.0:7410"]
    environment:
      <<: *service-environment
      ELASTRAIN_ADMIN_TOKEN: ${ELASTRAIN_ADMIN_TOKEN:?set it in deploy/.env}
      ELASTRAIN_JOIN_TOKEN: ${ELASTRAIN_JOIN_TOKEN:?set it in deploy/.env}
    ports: ["127.0.0.1:7410:7410"]
    volumes: ["job-manager:/var/lib/elastrain"]

  gpu-expander:
    <<: *elastrain
    command: [serve, gpu-expander, --listen, "0.0.0.0:7411", --mem-controller, "mem-controller:7412"]
    environment: *service-environment

  mem-controller:
    <<: *elastrain
    command: [serve, mem-controller, --listen, "0.0.0.0:7412"]
    environment: *service-environment

  planner:
    <<: *elastrain
    command: [serve, planner, --listen, "0.0.0.0:7413"]
    environment: *service-environment

  node:
    <<: *elastrain
    command: [serve, node, --name, node-1, --slots, "4"]
    environment:
      <<: *tracing
      ELASTRAIN_ADDRESS: job-manager:7410
      ELASTRAIN_JOIN_TOKEN: ${ELASTRAIN_JOIN_TOKEN:?set it in deploy/.env}
    depends_on: [job-manager]
    volumes: ["node:/var/lib/elastrain"]

  nats:
    image: nats:2.10-alpine
    command: [--jetstream, --store_dir, /data, --auth, "${NATS_TOKEN:?set it in deploy/.env}"]
    restart: unless-stopped
    volumes: ["nats:/data"]

  jaeger:
    image: jaegertracing/all-in-one:1.62.0
    ports: ["127.0.0.1:16686:16686", "127.0.0.1:4318:4318"]
    restart: unless-stopped

volumes:
  job-manager:
  node:
  nats:
