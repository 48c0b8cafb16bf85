# Eight NVIDIA GPUs for each pod, and a rank for each. This has not run on a GPU.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: job.yaml
