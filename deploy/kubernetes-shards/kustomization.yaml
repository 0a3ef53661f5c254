# Several shards and a lake, on top of ../kubernetes, which has the image and the other settings.
# Make the secrets first: see docs/runbook.md. docs/sizing.md says how many shards you need.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../kubernetes, shards.yaml]
patches:
  - path: consumer.yaml
configMapGenerator:
  - name: stepwatch-settings
    behavior: merge
    literals:
      # The only place that has the number of shards. Raise it here, never with `kubectl scale`.
      - STEPWATCH_SHARDS=3
      - STEPWATCH_SHARD_URLS=http://stepwatch-consumer-{shard}.stepwatch-shards:6063
      - STEPWATCH_LAKE=s3://YOUR_BUCKET/stepwatch
      # Without this the volumes fill up. The lake keeps what a shard deletes by age.
      # - STEPWATCH_DELETE_STEPS_DAYS=14
replicas:
  # One for each 2,000 workers.
  - {name: stepwatch-gateway, count: 4}
replacements:
  - source: {kind: ConfigMap, name: stepwatch-settings, fieldPath: data.STEPWATCH_SHARDS}
    targets:
      - select: {kind: StatefulSet, name: stepwatch-consumer}
        fieldPaths: [spec.replicas]
