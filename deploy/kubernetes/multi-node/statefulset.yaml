apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: omni
spec:
  # As many as OMNI_NNODES.
  replicas: 2
  # Node 0 turns away a node of another version, model or layout, so a rolling update would stall at its first pod.
  updateStrategy:
    type: OnDelete
    rollingUpdate: null
  template:
    spec:
      containers:
        - name: omni
          args:
            - --node-rank=$(POD_INDEX)
            - --master-addr=omni-0.omni-nodes
          env:
            - name: POD_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - name: OMNI_CLUSTER_TOKEN
              valueFrom:
                secretKeyRef:
                  name: omni
                  key: cluster-token
