apiVersion: v1
kind: Service
metadata:
  name: safelaunch
spec:
  clusterIP: None
  publishNotReadyAddresses: true # a pod is ready only once it has found the others
  selector: {app.kubernetes.io/name: safelaunch, app.kubernetes.io/component: trainer}
  ports:
    - {name: metrics, port: 9400}
