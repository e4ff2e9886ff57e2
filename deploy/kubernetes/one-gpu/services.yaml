# For clients.
apiVersion: v1
kind: Service
metadata:
  name: omni
spec:
  selector:
    app.kubernetes.io/name: omni
  ports:
    - name: http
      port: 8000
      targetPort: http
    - name: grpc
      port: 50051
      targetPort: grpc
      appProtocol: kubernetes.io/h2c
---
# Names each pod, as omni-0.omni-nodes. Nodes need the names in order to become ready.
apiVersion: v1
kind: Service
metadata:
  name: omni-nodes
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: omni
