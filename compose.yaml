# Kafka, one gateway and the consumer, for one machine. `--profile demo` adds two workers, one leaking.
# `--profile shards` adds a second installation: three shards, their gateway, and a lake on an S3 server.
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

x-sharded-settings: &sharded-settings
  <<: *settings
  STEPWATCH_ALLOWED_HOSTS: shard-*
  # Its own topics, so that the single store is left as it is.
  STEPWATCH_TOPIC_PREFIX: sharded
  # One service below for each.
  STEPWATCH_SHARDS: "3"

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: stepwatch
  AWS_SECRET_ACCESS_KEY: ${LAKE_SECRET_KEY:-not-a-secret}

x-shard-settings: &shard-settings
  <<: [*sharded-settings, *s3-keys]
  STEPWATCH_SHARD_URLS: http://shard-{shard}:6063
  STEPWATCH_PUBLIC_URL: http://127.0.0.1:6070
  STEPWATCH_LAKE: s3://stepwatch/lake
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_ALLOW_HTTP: "true"
  AWS_REGION: us-east-1

x-shard: &shard
  <<: *service
  profiles: [shards]
  command: [consumer]
  depends_on:
    kafka:
      condition: service_healthy
    s3-bucket:
      condition: service_completed_successfully

x-seaweedfs: &seaweedfs
  image: chrislusf/seaweedfs:4.18
  profiles: [shards]
  security_opt: ["no-new-privileges:true"]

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

  shard-gateway:
    <<: *service
    profiles: [shards]
    command: [gateway]
    environment:
      <<: *sharded-settings
      STEPWATCH_GRPC: 0.0.0.0:6064
    ports: ["127.0.0.1:6067:6063", "127.0.0.1:6066:6064"]

  shard-0:
    <<: *shard
    environment:
      <<: *shard-settings
      STEPWATCH_SHARD: "0"
    ports: ["127.0.0.1:6070:6063"]
    volumes: ["shard-0:/var/lib/stepwatch"]

  shard-1:
    <<: *shard
    environment:
      <<: *shard-settings
      STEPWATCH_SHARD: "1"
    ports: ["127.0.0.1:6071:6063"]
    volumes: ["shard-1:/var/lib/stepwatch"]

  shard-2:
    <<: *shard
    environment:
      <<: *shard-settings
      STEPWATCH_SHARD: "2"
    ports: ["127.0.0.1:6072:6063"]
    volumes: ["shard-2:/var/lib/stepwatch"]

  # It publishes no port, since anyone can read its default key here. Set LAKE_SECRET_KEY before you add one.
  s3:
    <<: *seaweedfs
    restart: unless-stopped
    command:
      - server
      - -dir=/data
      # The master, the volumes and the filer ask for no key, so they stay inside the container.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -master.telemetry=false
      - -master.peers=none
      # The image would reserve a GiB for each of a bucket's volumes.
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=256
      - -volume.max=0
      - -volume.preStopSeconds=0
    environment: *s3-keys
    volumes: ["lake:/data"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      timeout: 5s
      start_period: 60s

  s3-bucket:
    <<: *seaweedfs
    network_mode: service:s3
    entrypoint: [sh, -c]
    command:
      - |
        run() { echo "$$1" | weed shell -master=127.0.0.1:9333; }
        has_bucket() { run s3.bucket.list | grep -qw stepwatch; }
        has_bucket || { run "s3.bucket.create -name stepwatch" && has_bucket; }
    depends_on:
      s3:
        condition: service_healthy

volumes:
  kafka:
  store:
  shard-0:
  shard-1:
  shard-2:
  lake:
