# Trains the example on CPUs. Rank 1 raises in step 25, and the job recovers inside its pods.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
patches:
  - target: {kind: Job}
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/args
        value: [/app/examples/train.py, --device=cpu, --fault=exception:1:25]
