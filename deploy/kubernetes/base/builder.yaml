apiVersion: apps/v1
kind: Deployment
metadata: {name: builder}
spec:
  replicas: 1  # A lease makes more of them safe, as during a rollout.
  selector: {matchLabels: {app: builder}}
  template:
    metadata: {labels: {app: builder}}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: builder
          image: espalier
          args: [builder, --metrics-port=9100]
          envFrom: [{configMapRef: {name: settings}}, {secretRef: {name: store}}]
          env:
            - {name: REDIS_PASSWORD, valueFrom: {secretKeyRef: {name: redis, key: password}}}
            - {name: ESPALIER_REDIS, value: "redis://:$(REDIS_PASSWORD)@redis:6379/0"}
          ports: [{name: metrics, containerPort: 9100}]
          startupProbe: {tcpSocket: {port: metrics}, periodSeconds: 2, failureThreshold: 90}
          livenessProbe: {httpGet: {path: /metrics, port: metrics}, timeoutSeconds: 10, failureThreshold: 12}
          resources: {requests: {cpu: 500m, memory: 2Gi}, limits: {memory: 4Gi}}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: builder}
spec:
  clusterIP: None
  selector: {app: builder}
  ports: [{name: metrics, port: 9100, targetPort: metrics}]
