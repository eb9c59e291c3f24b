# docs/operations.md says how to make the .env file that this needs.
name: toolbus

x-toolbus: &toolbus
  build: .
  restart: unless-stopped
  # Longer than TOOLBUS_DRAIN_SECONDS, so that running calls can finish.
  stop_grace_period: 45s
  cap_drop: [ALL]
  depends_on: [rabbitmq, postgres, redis]
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:7070/readyz"]
    interval: 5s

x-settings: &settings
  AMQP_URL: amqp://toolbus:${SERVICE_PASSWORD:?}@rabbitmq:5672/%2f
  POSTGRES_URL: postgres://toolbus:${SERVICE_PASSWORD:?}@postgres:5432/toolbus
  REDIS_URL: redis://:${SERVICE_PASSWORD:?}@redis:6379
  TOOLBUS_MASTER_KEY: ${TOOLBUS_MASTER_KEY:?}

services:
  rabbitmq:
    image: rabbitmq:4.2
    # The broker keeps its data under its host name.
    hostname: rabbitmq
    restart: unless-stopped
    environment:
      RABBITMQ_DEFAULT_USER: toolbus
      RABBITMQ_DEFAULT_PASS: ${SERVICE_PASSWORD:?}
    ports: ["127.0.0.1:5672:5672"]
    volumes: ["rabbitmq:/var/lib/rabbitmq"]

  postgres:
    image: pgvector/pgvector:pg18
    restart: unless-stopped
    command: [postgres, -c, max_connections=400]
    environment:
      POSTGRES_USER: toolbus
      POSTGRES_PASSWORD: ${SERVICE_PASSWORD:?}
    volumes: ["postgres:/var/lib/postgresql"]

  redis:
    image: redis:8
    restart: unless-stopped
    command: [redis-server, --requirepass, "${SERVICE_PASSWORD:?}"]

  coordinator:
    <<: *toolbus
    command: [coordinator, --listen, "0.0.0.0:7070"]
    environment:
      <<: *settings
      TOOLBUS_ADMIN_KEY: ${TOOLBUS_ADMIN_KEY:?}
    ports: ["127.0.0.1:7070:7070"]

  worker:
    <<: *toolbus
    command: [worker, --listen, "0.0.0.0:7070"]
    environment: *settings
    # Lets an unprivileged worker build sandboxes. docs/sandbox.md explains each line.
    security_opt:
      - seccomp=./deploy/seccomp.json
      - systempaths=unconfined
      - no-new-privileges:true
      # - apparmor=toolbus-container

volumes:
  rabbitmq:
  postgres:
