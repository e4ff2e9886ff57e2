# One server, and so one queue, on two pods of four GPUs. Omni measures the links and picks the layout, which on an
# ordinary network keeps heavy traffic inside each pod.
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
