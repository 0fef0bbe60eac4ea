apiVersion: apps/v1
kind: Deployment
metadata: {name: trainer}
spec:
  replicas: 1  # A lease makes more of them safe. The schedule is in the store, so a restart keeps it.
  selector: {matchLabels: {app: trainer}}
  template:
    metadata: {labels: {app: trainer}}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: trainer
          image: espalier
          args: [trainer, --every=24h, --metrics-port=9102]
          envFrom: [{configMapRef: {name: settings}}, {secretRef: {name: store}}]
          env:
            - {name: OMP_NUM_THREADS, value: "2"}  # Or torch would start a thread for each of the node's cores.
            - {name: REDIS_PASSWORD, valueFrom: {secretKeyRef: {name: redis, key: password}}}
            - {name: ESPALIER_REDIS, value: "redis://:$(REDIS_PASSWORD)@redis:6379/0"}
          ports: [{name: metrics, containerPort: 9102}]
          startupProbe: {tcpSocket: {port: metrics}, periodSeconds: 2, failureThreshold: 90}
          livenessProbe: {httpGet: {path: /metrics, port: metrics}, timeoutSeconds: 10, failureThreshold: 12}
          resources: {requests: {cpu: "1", memory: 2Gi}, limits: {memory: 8Gi}}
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
metadata: {name: trainer}
spec:
  clusterIP: None
  selector: {app: trainer}
  ports: [{name: metrics, port: 9102, targetPort: metrics}]
