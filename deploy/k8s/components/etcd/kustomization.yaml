# From 1 to 8 pods, any of which can be lost, with a three-member etcd of the job's own.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [etcd.yaml]
patches:
  - path: job.yaml
