# The run lives in a bucket, and the pods share no volume. The NetworkPolicy limits only what comes in, so they can reach it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [account.yaml]
configMapGenerator:
  - name: safelaunch-bucket # all of it becomes the pods' variables, such as AWS_ENDPOINT_URL
    literals: [RUNS=s3://my-bucket/runs, AWS_REGION=us-east-1]
patches:
  - path: job.yaml
  - path: no-claim.yaml
