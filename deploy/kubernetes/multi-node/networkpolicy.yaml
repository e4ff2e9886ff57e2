# The nodes may reach each other on any port, since NCCL and the workers let the system pick theirs.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: omni-nodes
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: omni
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: omni
