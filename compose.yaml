# Kafka, one gateway and the consumer. Nothing here authenticates, so ports open on loopback only.
name: stepwatch

x-stepwatch: &stepwatch
  build:
    context: .
    dockerfile: deploy/Dockerfile
  restart: unless-stopped
  environment:
    STEPWATCH_KAFKA: kafka:19092
    STEPWATCH_HTTP: 0.0.0.0:6063
    STEPWATCH_GRPC: 0.0.0.0:6064
  depends_on:
    kafka:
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
    <<: *stepwatch
    command: [gateway]
    ports: ["127.0.0.1:6065:6063", "127.0.0.1:6064:6064"]

  consumer:
    <<: *stepwatch
    command: [consumer]
    ports: ["127.0.0.1:6063:6063"]
    volumes: ["store:/var/lib/stepwatch"]

volumes:
  kafka:
  store:
