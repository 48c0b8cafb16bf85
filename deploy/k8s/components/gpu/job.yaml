apiVersion: batch/v1
kind: Job
metadata:
  name: safelaunch
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: trainer
          env:
            - {name: PET_NPROC_PER_NODE, value: gpu}
          resources:
            requests: {cpu: "32", memory: 256Gi}
            limits: {memory: 256Gi, nvidia.com/gpu: 8}
