apiVersion: batch/v1
kind: Job
metadata:
  name: safelaunch
spec:
  template:
    spec:
      containers:
        - name: trainer
          resources:
            limits: {rdma/rdma_shared_device_a: 1} # `kubectl describe node` shows what your device plug-in calls it
