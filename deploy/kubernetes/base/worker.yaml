apiVersion: apps/v1
kind: Deployment
metadata: {name: worker}
spec:  # The autoscaler owns the number of replicas.
  selector: {matchLabels: {app: worker}}
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}}
  template:
    metadata: {labels: {app: worker}}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # They would put ESPALIER_* variables of their own among the settings.
      terminationGracePeriodSeconds: 45  # Over --linger and --drain together.
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app: worker}}
      containers:
        - name: worker
          image: espalier
          args: [serve, --keys=/keys/keys.json, --metrics-port=9101, --linger=15, --drain=20]
          envFrom: [{configMapRef: {name: settings}}, {secretRef: {name: store}}]
          env:
            - {name: REDIS_PASSWORD, valueFrom: {secretKeyRef: {name: redis, key: password}}}
            - {name: ESPALIER_REDIS, value: "redis://:$(REDIS_PASSWORD)@redis:6379/0"}
          ports:
            - {name: http, containerPort: 8080}
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9101}
          # The metrics port stays plain HTTP under --tls-cert.
          # /healthz answers while a version loads, so a large one needs no longer start-up probe.
          startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 2, failureThreshold: 90}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 2, timeoutSeconds: 2}
          resources: {requests: {cpu: "1", memory: 2Gi}, limits: {memory: 4Gi}}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: keys, secret: {secretName: keys}}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}  # A version is fetched to here.
---
apiVersion: v1
kind: Service
metadata: {name: espalier}
spec:
  selector: {app: worker}
  ports: [{name: http, port: 8080, targetPort: http}]
---
# A cluster IP would pin all calls of a gRPC channel to one pod. This name resolves to every ready one.
apiVersion: v1
kind: Service
metadata: {name: espalier-grpc}
spec:
  clusterIP: None
  selector: {app: worker}
  ports: [{name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}]
---
# For Prometheus, which must see unready workers too.
apiVersion: v1
kind: Service
metadata: {name: worker}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: worker}
  ports: [{name: metrics, port: 9101, targetPort: metrics}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: worker}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: {matchLabels: {app: worker}}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: worker}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: worker}
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - {type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 60}}}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 600}  # A new worker has to load a version before it helps.
