apiVersion: v1
kind: Service
metadata:
  name: stepwatch-gateway
spec:
  selector: {app.kubernetes.io/name: stepwatch, app.kubernetes.io/component: gateway}
  # A debugged job's calls must all reach the gateway that holds its watches.
  sessionAffinity: ClientIP
  ports:
    - {name: http, port: 6063, targetPort: http}
    - {name: grpc, port: 6064, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stepwatch-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: stepwatch, app.kubernetes.io/component: gateway}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stepwatch-gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: stepwatch, app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: stepwatch, app.kubernetes.io/component: gateway}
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
        - name: gateway
          image: stepwatch
          args: [gateway]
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
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          ports:
            - {name: http, containerPort: 6063}
            - {name: grpc, containerPort: 6064}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
