apiVersion: batch/v1
kind: Job
metadata:
  name: safelaunch # the Service must have the same name
spec:
  completionMode: Indexed
  completions: 2 # keep completions, parallelism and PET_NNODES equal
  parallelism: 2
  backoffLimit: 20 # replaced pods, over the Job's whole life; a worker's failure replaces none
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore # evictions, preemptions and lost nodes
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: FailJob # training failed for good, or the configuration is wrong
        onExitCodes: {containerName: trainer, operator: In, values: [1, 2]}
      - action: Count # 70, 75 and 128+N: the pod is replaced
        onExitCodes: {containerName: trainer, operator: NotIn, values: [1, 2]}
  template:
    metadata:
      labels: {app.kubernetes.io/name: safelaunch, app.kubernetes.io/component: trainer}
    spec:
      subdomain: safelaunch
      restartPolicy: Never
      terminationGracePeriodSeconds: 330 # PET_SHUTDOWN_TIMEOUT, and time to kill the workers
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: safelaunch
          imagePullPolicy: IfNotPresent
          command: [safelaunch]
          args: [/script/train.py]
          workingDir: /data
          env:
            - name: JOB
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
            - name: PET_NODE_RANK
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
            - {name: PET_NNODES, value: "2"}
            - {name: PET_NPROC_PER_NODE, value: "1"}
            - {name: PET_RDZV_BACKEND, value: static}
            - {name: PET_RDZV_ENDPOINT, value: "$(JOB)-0.$(JOB):29500"}
            - {name: PET_RDZV_ID, value: "$(JOB)"}
            - {name: PET_RDZV_CONF, value: join_timeout=1800} # a new pod may wait for a machine and an image
            - {name: PET_RUN_DIR, value: "/data/$(JOB)"}
            - {name: PET_SHUTDOWN_TIMEOUT, value: "300"}
            - {name: PET_REPLACE_ON_OOM, value: "1"}
            - {name: PET_METRICS_PORT, value: "9400"}
            - {name: HOME, value: /tmp}
            - {name: USER, value: trainer} # torch names its caches after it
          ports:
            - {name: metrics, containerPort: 9400}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: script, mountPath: /script, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: safelaunch}
        - name: script
          configMap: {name: safelaunch-script}
        - name: shm
          emptyDir: {medium: Memory}
        - name: tmp
          emptyDir: {}
