# Kafka, one gateway and the consumer, for one machine. `--profile demo` adds two workers, one leaking.
# Ports open on loopback only. Before you open them wider, read docs/security.md and set the tokens.
name: stepwatch

x-image: &image
  image: stepwatch:local
  build:
    context: .
    dockerfile: deploy/Dockerfile
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-settings: &settings
  STEPWATCH_KAFKA: kafka:19092
  STEPWATCH_HTTP: 0.0.0.0:6063
  STEPWATCH_ALLOW_UNAUTHENTICATED: "true"
  STEPWATCH_ALLOWED_HOSTS: gateway,consumer
  STEPWATCH_PUBLISH_TOKEN: ${STEPWATCH_PUBLISH_TOKEN:-}
  STEPWATCH_READ_TOKEN: ${STEPWATCH_READ_TOKEN:-}
  STEPWATCH_ADMIN_TOKEN: ${STEPWATCH_ADMIN_TOKEN:-}

x-service: &service
  <<: *image
  restart: unless-stopped
  stop_grace_period: 30s
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:6063/readyz')"]
    interval: 10s
    timeout: 5s
    start_period: 60s
  depends_on:
    kafka:
      condition: service_healthy

x-demo: &demo
  <<: *image
  profiles: [demo]
  entrypoint: [python, -m, stepwatch.demo.trainer]
  # A worker trains until its input closes.
  stdin_open: true
  environment:
    STEPWATCH_TOKEN: ${STEPWATCH_PUBLISH_TOKEN:-}
  healthcheck:
    disable: true
  depends_on:
    gateway:
      condition: service_healthy

services:
  kafka:
    image: apache/kafka:4.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 10s
      timeout: 15s
      retries: 12

  gateway:
    <<: *service
    command: [gateway]
    environment:
      <<: *settings
      STEPWATCH_GRPC: 0.0.0.0:6064
    ports: ["127.0.0.1:6065:6063", "127.0.0.1:6064:6064"]

  consumer:
    <<: *service
    command: [consumer]
    environment: *settings
    ports: ["127.0.0.1:6063:6063"]
    volumes: ["store:/var/lib/stepwatch"]

  steady-worker:
    <<: *demo
    command: ["http://gateway:6063", demo, "0"]

  leaking-worker:
    <<: *demo
    command: ["http://gateway:6063", demo, "1", leak]

volumes:
  kafka:
  store:
