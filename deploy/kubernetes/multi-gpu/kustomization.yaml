# Pods of four GPUs, each a whole server that picks its own layout.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../one-gpu
patches:
  - path: statefulset.yaml
configMapGenerator:
  - name: omni
    behavior: merge
    literals:
      - OMNI_NUM_GPUS=4
