apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: safelaunch-etcd
spec:
  serviceName: safelaunch-etcd
  replicas: 3
  podManagementPolicy: Parallel
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete} # it holds one key, and nothing that a resume needs
  selector:
    matchLabels: {app.kubernetes.io/name: safelaunch, app.kubernetes.io/component: etcd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: safelaunch, app.kubernetes.io/component: etcd}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: safelaunch, app.kubernetes.io/component: etcd}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: etcd
          image: safelaunch
          imagePullPolicy: IfNotPresent
          command:
            - sh
            - -c
            - |
              set=${POD%-*}
              exec etcd --name="$POD" --data-dir=/var/lib/etcd/data --auto-compaction-retention=1h \
                --listen-client-urls=http://0.0.0.0:2379 --advertise-client-urls="http://$POD.$set:2379" \
                --listen-peer-urls=http://0.0.0.0:2380 --initial-advertise-peer-urls="http://$POD.$set:2380" \
                --initial-cluster="$set-0=http://$set-0.$set:2380,$set-1=http://$set-1.$set:2380,$set-2=http://$set-2.$set:2380"
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
          readinessProbe:
            httpGet: {path: /health, port: client}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 256Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/etcd}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: safelaunch-etcd
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: safelaunch, app.kubernetes.io/component: etcd}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: safelaunch-etcd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: safelaunch, app.kubernetes.io/component: etcd}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: safelaunch-etcd
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: safelaunch, app.kubernetes.io/component: etcd}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: safelaunch, app.kubernetes.io/component: trainer}
      ports:
        - {port: client}
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: safelaunch, app.kubernetes.io/component: etcd}
      ports:
        - {port: peer}
