# An InfiniBand or RoCE device for each pod, without which NCCL falls back to TCP. This has not run on one.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: device.yaml
  - path: locked-memory.yaml
