# Needs three secrets, `keys`, `redis` and `store`: see docs/operations.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: espalier
resources: [worker.yaml, builder.yaml, trainer.yaml, redis.yaml]
images: [{name: espalier, newTag: 0.1.0}]
configMapGenerator:
  - name: settings
    literals:
      - ESPALIER_DATA_DIR=s3://espalier/store  # The secret `store` can override this.
