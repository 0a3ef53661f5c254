# Set the image and the settings, and make the secret: see docs/runbook.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [consumer.yaml, gateway.yaml]
images:
  - name: stepwatch
    newName: registry.example.com/stepwatch
    newTag: 0.1.0
configMapGenerator:
  - name: stepwatch-settings
    literals:
      - STEPWATCH_KAFKA=kafka-bootstrap:9092
      - STEPWATCH_KAFKA_REPLICATION=3
      - STEPWATCH_PUBLIC_URL=https://stepwatch.example.com
      - STEPWATCH_HTTP=0.0.0.0:6063
      - STEPWATCH_GRPC=0.0.0.0:6064
      # Your pods' network. Anyone in it can send debugger events.
      - STEPWATCH_GRPC_ALLOW=10.0.0.0/8
