# Eight NVIDIA GPUs for each pod, and a rank for each. This has not run on a GPU.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: job.yaml
  # Seven checkpoints of 280 GiB, which is 25 billion parameters with AdamW. docs/kubernetes.md has the rule.
  - target: {kind: PersistentVolumeClaim, name: safelaunch}
    patch: |
      - {op: replace, path: /spec/resources/requests/storage, value: 2Ti}
