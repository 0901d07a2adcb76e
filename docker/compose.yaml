# A trainer, a gateway, two replicas and Jaeger, all on CPUs:
#   OMNICTL_TOKEN=$(openssl rand -hex 16) docker compose -f docker/compose.yaml up --build
name: omnictl

x-omnictl: &omnictl
  build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
  init: true
  volumes: ["cache:/home/omnictl/.cache"]

x-environment: &environment
  OMNICTL_TOKEN: ${OMNICTL_TOKEN:?set it to a secret that all the services share}
  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://jaeger:4317

x-replica: &replica
  <<: *omnictl
  command: omnictl serve ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} --listen 0.0.0.0:7700 --wait-for-gateway
  environment: {<<: *environment, OTEL_SERVICE_NAME: replica}
  restart: unless-stopped

services:
  replica-0: {<<: *replica, hostname: replica-0}
  replica-1: {<<: *replica, hostname: replica-1}

  gateway:
    <<: *omnictl
    command: omnictl gateway --listen 0.0.0.0:7700 --to replica-0:7700 --to replica-1:7700
    environment: {<<: *environment, OTEL_SERVICE_NAME: gateway}
    ports: ["127.0.0.1:7700:7700"]
    restart: unless-stopped

  trainer:
    <<: *omnictl
    command: python3 trainer.py ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} gateway:7700
    environment: {<<: *environment, OTEL_SERVICE_NAME: trainer}
    depends_on: [gateway]

  jaeger:
    image: jaegertracing/jaeger:2.15.0
    ports: ["127.0.0.1:16686:16686"]

volumes:
  cache:
