# The StatefulSet keeps its name, so that a single store's volume becomes shard 0's.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: stepwatch-consumer
spec:
  serviceName: stepwatch-shards
  # A shard that cannot start must not keep the later ones from starting.
  podManagementPolicy: Parallel
  template:
    spec:
      containers:
        - name: consumer
          env:
            - name: STEPWATCH_SHARD
              valueFrom:
                # Kubernetes sets this label since 1.28.
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
          envFrom:
            - configMapRef: {name: stepwatch-settings}
            - secretRef: {name: stepwatch-secrets}
            - secretRef: {name: stepwatch-lake}
  volumeClaimTemplates:
    - metadata:
        name: store
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 500Gi}
