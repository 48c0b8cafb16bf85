apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: safelaunch
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
