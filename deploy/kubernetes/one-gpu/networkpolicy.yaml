# Only the API can be reached. NCCL listens on the pod's address even within one pod, and asks for no token.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: omni
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: omni
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000
        - port: 50051
