# Gives each shard its own name. People use the Service `stepwatch`, which leads to any of them.
apiVersion: v1
kind: Service
metadata:
  name: stepwatch-shards
spec:
  clusterIP: None
  # Otherwise DNS caches would go on hiding a shard that has come back.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: stepwatch, app.kubernetes.io/component: consumer}
  ports:
    - {name: http, port: 6063, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stepwatch-shards
spec:
  maxUnavailable: 1
  # A shard that cannot start must not keep its node from being drained.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: stepwatch, app.kubernetes.io/component: consumer}
