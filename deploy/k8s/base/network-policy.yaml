# Nothing between the pods is encrypted, and torch's ports are not authenticated, so only the job's own pods get in.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: safelaunch
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: safelaunch, app.kubernetes.io/component: trainer}
  policyTypes: [Ingress]
  ingress:
    - from: # on any port, since gloo and NCCL choose their own
        - podSelector:
            matchLabels: {app.kubernetes.io/name: safelaunch, app.kubernetes.io/component: trainer}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: metrics}
