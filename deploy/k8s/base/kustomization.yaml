# Two pods that train train.py on a shared volume. docs/kubernetes.md shows how to build on it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml, service.yaml, volume.yaml, network-policy.yaml]
configMapGenerator:
  - name: safelaunch-script
    files: [train.py]
configurations: [names.yaml]
