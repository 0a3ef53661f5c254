apiVersion: v1
kind: Service
metadata:
  name: stepwatch
spec:
  selector: {app.kubernetes.io/name: stepwatch, app.kubernetes.io/component: consumer}
  ports:
    - {name: http, port: 6063, targetPort: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: stepwatch-consumer
spec:
  # One consumer owns the store. For several, use ../kubernetes-shards.
  replicas: 1
  serviceName: stepwatch
  selector:
    matchLabels: {app.kubernetes.io/name: stepwatch, app.kubernetes.io/component: consumer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stepwatch, app.kubernetes.io/component: consumer}
    spec:
      automountServiceAccountToken: false
      # They would add variables that start with STEPWATCH_.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: consumer
          image: stepwatch
          args: [consumer]
          envFrom:
            - configMapRef: {name: stepwatch-settings}
            - secretRef: {name: stepwatch-secrets}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          # Migrations run before it answers.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 180
          # Not /readyz: the dashboard and the metrics matter most while ingest is down.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
          ports:
            - {name: http, containerPort: 6063}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 6Gi}
          volumeMounts:
            - {name: store, mountPath: /var/lib/stepwatch}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: store
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
