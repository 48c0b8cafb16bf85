apiVersion: batch/v1
kind: Job
metadata:
  name: safelaunch
spec:
  template:
    spec:
      serviceAccountName: safelaunch
      containers:
        - name: trainer
          envFrom:
            - configMapRef: {name: safelaunch-bucket}
            - secretRef: {name: safelaunch-bucket-keys, optional: true} # AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
          env:
            - name: JOB # again, since a patch's variables come first, and a reference sees only earlier ones
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
            - {name: PET_RUN_DIR, value: "$(RUNS)/$(JOB)"}
      volumes:
        - name: data # the pod's own, which goes with it
          persistentVolumeClaim: null
          emptyDir: {}
