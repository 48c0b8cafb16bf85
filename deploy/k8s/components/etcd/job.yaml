apiVersion: batch/v1
kind: Job
metadata:
  name: safelaunch
spec:
  successPolicy: # status 0 is the whole job's verdict, and a pod that started after it would begin another launch
    rules: [{succeededCount: 1}]
  template:
    spec:
      containers:
        - name: trainer
          env:
            - name: JOB # again, since a patch's variables come first, and a reference sees only earlier ones
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
            - {name: PET_NNODES, value: "1:8"}
            - {name: PET_RDZV_BACKEND, value: etcd3}
            - name: PET_RDZV_ENDPOINT
              value: "$(JOB)-etcd-0.$(JOB)-etcd,$(JOB)-etcd-1.$(JOB)-etcd,$(JOB)-etcd-2.$(JOB)-etcd"
