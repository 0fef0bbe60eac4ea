# One GPU for each worker. The builder and the trainer stay on the CPU image.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: worker, namespace: espalier}
      spec:
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: espalier-cuda
                env: [{name: ESPALIER_DEVICE, value: cuda}]
                resources: {requests: {memory: 8Gi}, limits: {memory: 16Gi, nvidia.com/gpu: 1}}
images: [{name: espalier-cuda, newTag: 0.1.0}]
