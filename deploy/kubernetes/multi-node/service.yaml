# Only node 0 has the gateway.
apiVersion: v1
kind: Service
metadata:
  name: omni
spec:
  selector:
    apps.kubernetes.io/pod-index: "0"
