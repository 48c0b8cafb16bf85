# RDMA locks memory, far beyond a container's usual limit. IPC_LOCK lifts that limit, but Kubernetes gives an added
# capability only to root. If the nodes' container runtime has an unlimited memlock, leave this patch out, and the pods
# meet the restricted level again.
apiVersion: batch/v1
kind: Job
metadata:
  name: safelaunch
spec:
  template:
    spec:
      containers:
        - name: trainer
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            capabilities: {add: [IPC_LOCK]}
