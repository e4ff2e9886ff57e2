# Pods of one GPU, each a whole server. The other two layouts are patches on this one.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - statefulset.yaml
  - services.yaml
  - networkpolicy.yaml
configMapGenerator:
  - name: omni
    literals:
      - OMNI_MODEL=Tongyi-MAI/Z-Image-Turbo
      # With `auto`, a pod that was not given its GPU would serve from the CPU.
      - OMNI_DEVICE=cuda
      - OMNI_LOG_FORMAT=json
      - OMNI_SHUTDOWN_TIMEOUT=120
