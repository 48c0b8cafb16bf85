# A runtime for Kubeflow Trainer v2, whose controller passes the nodes and the endpoint as PET_* variables.
# It has not run under Kubeflow. The claim `safelaunch` is that of ../base/volume.yaml.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: safelaunch
  labels: {trainer.kubeflow.org/framework: torch}
spec:
  mlPolicy:
    numNodes: 2
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              backoffLimit: 20
              podFailurePolicy:
                rules:
                  - action: Ignore
                    onPodConditions: [{type: DisruptionTarget, status: "True"}]
                  - action: FailJob
                    onExitCodes: {containerName: node, operator: In, values: [1, 2]}
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 330
                  securityContext:
                    runAsNonRoot: true
                    runAsUser: 10001
                    runAsGroup: 10001
                    fsGroup: 10001
                    seccompProfile: {type: RuntimeDefault}
                  containers:
                    - name: node
                      image: safelaunch
                      command: [safelaunch] # a TrainJob gives the script as trainer.args
                      args: [/app/examples/train.py]
                      workingDir: /data
                      env:
                        - name: JOB
                          valueFrom: {fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-name']"}}
                        - {name: PET_RUN_DIR, value: "/data/$(JOB)"}
                        - {name: PET_SHUTDOWN_TIMEOUT, value: "300"}
                        - {name: PET_REPLACE_ON_OOM, value: "1"}
                      securityContext:
                        allowPrivilegeEscalation: false
                        capabilities: {drop: [ALL]}
                      volumeMounts:
                        - {name: data, mountPath: /data}
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    - name: data
                      persistentVolumeClaim: {claimName: safelaunch}
                    - name: shm
                      emptyDir: {medium: Memory}
