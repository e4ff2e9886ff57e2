# One server on two pods of four GPUs: Ulysses within each pod, and a ring between them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../multi-gpu
  - networkpolicy.yaml
patches:
  - path: statefulset.yaml
  - path: service.yaml
configMapGenerator:
  - name: omni
    behavior: merge
    literals:
      - OMNI_NNODES=2
      - OMNI_NUM_GPUS=8
      - OMNI_USP=4
      - OMNI_RING=2
