# Nexus on PostgreSQL and Redis, running the examples. See docs/how-to/install.md.
name: nexus

x-nexus: &nexus
  build: .
  init: true  # Reaps the processes of local runs.
  restart: unless-stopped
  stop_grace_period: 30s
  environment:
    NEXUS_DATABASE_URL: postgresql://nexus:${POSTGRES_PASSWORD:-nexus}@postgres:5432/nexus
    NEXUS_REDIS_URL: redis://redis:6379/0
    NEXUS_PUBLIC_URL: http://api:8080
    NEXUS_TEMPLATES: /templates
  volumes:
    - data:/var/lib/nexus  # The signing key, and large payloads and results.
    - ./examples:/templates:ro
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-often: &often {interval: 5s, timeout: 5s, retries: 12}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: nexus
      POSTGRES_DB: nexus
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-nexus}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *often
      # Over TCP: while it first sets itself up, it answers on its socket only.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, nexus]

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --port, "6379", --save, ""]  # It holds nothing that has to be kept.
    healthcheck:
      <<: *often
      test: [CMD, redis-cli, -p, "6379", ping]

  migrate:
    <<: *nexus
    command: [migrate]
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}

  api:
    <<: *nexus
    command: [serve, --port, "8080"]
    ports: ["127.0.0.1:${API_PORT:-8080}:8080"]
    healthcheck:
      <<: *often
      test: [CMD, curl, -fsS, "http://127.0.0.1:8080/readyz"]

  # Runs the algorithms, as processes in its own container.
  local-worker:
    <<: *nexus
    command: [worker, --local-shard, local, --health-port, "9091"]
    healthcheck:
      <<: *often
      test: [CMD, curl, -fsS, "http://127.0.0.1:9091/readyz"]

  # Shares the dispatcher's duties. Give it --shards to launch on clusters.
  worker:
    <<: *nexus
    command: [worker, --health-port, "9090"]
    healthcheck:
      <<: *often
      test: [CMD, curl, -fsS, "http://127.0.0.1:9090/readyz"]

volumes:
  data:
  postgres:
