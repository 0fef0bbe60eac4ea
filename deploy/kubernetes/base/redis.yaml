apiVersion: apps/v1
kind: StatefulSet
metadata: {name: redis}
spec:
  serviceName: redis
  selector: {matchLabels: {app: redis}}
  template:
    metadata: {labels: {app: redis}}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: redis
          image: redis:7.4-alpine
          # With an empty password, protected mode admits nobody from outside the pod.
          args: [redis-server, --requirepass, $(REDISCLI_AUTH), --protected-mode, "yes", --dir, /data,
                 --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
          env: [{name: REDISCLI_AUTH, valueFrom: {secretKeyRef: {name: redis, key: password}}}]
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe: {exec: {command: [redis-cli, -e, ping]}, periodSeconds: 2}
          livenessProbe: {tcpSocket: {port: redis}}
          resources: {requests: {cpu: 250m, memory: 1Gi}}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: feed, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: feed}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Gi}}}
---
apiVersion: v1
kind: Service
metadata: {name: redis}
spec:
  clusterIP: None
  selector: {app: redis}
  ports: [{name: redis, port: 6379, targetPort: redis}]
---
# A second guard, where the cluster enforces it. Label your own producers `producer`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: redis}
spec:
  podSelector: {matchLabels: {app: redis}}
  ingress:
    - from:
        - podSelector: {matchExpressions: [{key: app, operator: In, values: [worker, builder, trainer, producer]}]}
      ports: [{port: 6379}]
