apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: omni
spec:
  template:
    spec:
      containers:
        - name: omni
          resources:
            requests:
              cpu: 8
              memory: 64Gi
            limits:
              nvidia.com/gpu: 4
