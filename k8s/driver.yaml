---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: charts-inputs-0430641e-driver
  labels:
    app.kubernetes.io/name: stillhouse
    app.kubernetes.io/instance: charts-inputs-0430641e
    app.kubernetes.io/component: driver
  annotations:
    stillhouse/store: s3://stillhouse/store
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: charts-inputs-0430641e-driver
  labels:
    app.kubernetes.io/name: stillhouse
    app.kubernetes.io/instance: charts-inputs-0430641e
    app.kubernetes.io/component: driver
  annotations:
    stillhouse/store: s3://stillhouse/store
rules:
- apiGroups:
  - ''
  resources:
  - configmaps
  verbs:
  - create
  - list
  - delete
- apiGroups:
  - kubeflow.org
  resources:
  - pytorchjobs
  verbs:
  - create
  - get
  - list
  - delete
- apiGroups:
  - ''
  resources:
  - pods
  - events
  verbs:
  - list
- apiGroups:
  - ''
  resources:
  - pods/log
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: charts-inputs-0430641e-driver
  labels:
    app.kubernetes.io/name: stillhouse
    app.kubernetes.io/instance: charts-inputs-0430641e
    app.kubernetes.io/component: driver
  annotations:
    stillhouse/store: s3://stillhouse/store
subjects:
- kind: ServiceAccount
  name: charts-inputs-0430641e-driver
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: charts-inputs-0430641e-driver
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: charts-inputs-0430641e-driver-d441811c
  labels:
    app.kubernetes.io/name: stillhouse
    app.kubernetes.io/instance: charts-inputs-0430641e
    app.kubernetes.io/component: driver
  annotations:
    stillhouse/store: s3://stillhouse/store
data:
  recipe.yaml: |
    name: charts-{inputs}
    store: s3://stillhouse/store
    model:
      path: HuggingFaceTB/SmolVLM-256M-Instruct
      processor:
        do_image_splitting: false
      lora: {}
      dtype: bfloat16
    data:
      train:
      - path: s3://stillhouse/data/train
      eval:
      - path: s3://stillhouse/data/eval
    objective:
      kind: distill
    train:
      epochs: 3
      batch_size: 64
    evaluate:
      max_new_tokens: 32
      gate:
        min: 0.6
      promote_to: charts
    cluster:
      nodes: 2
      jobs:
        evaluate:
          nodes: 1
      images:
        collect: localhost/stillhouse-collect:0.1.0
        train: localhost/stillhouse-train:0.1.0
        evaluate: localhost/stillhouse-evaluate:0.1.0
      secret: stillhouse
---
apiVersion: batch/v1
kind: Job
metadata:
  name: charts-inputs-0430641e-driver-d441811c
  labels:
    app.kubernetes.io/name: stillhouse
    app.kubernetes.io/instance: charts-inputs-0430641e
    app.kubernetes.io/component: driver
  annotations:
    stillhouse/store: s3://stillhouse/store
spec:
  activeDeadlineSeconds: 1814400
  ttlSecondsAfterFinished: 604800
  backoffLimit: 1000
  podFailurePolicy:
    rules:
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: 'True'
    - action: FailJob
      onExitCodes:
        containerName: pytorch
        operator: In
        values:
        - 1
        - 2
        - 3
        - 126
        - 127
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stillhouse
        app.kubernetes.io/instance: charts-inputs-0430641e
        app.kubernetes.io/component: driver
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: pytorch
        image: localhost/stillhouse-train:0.1.0
        command:
        - stillhouse
        args:
        - submit
        - /recipe/recipe.yaml
        - '--api'
        - pytorchjob
        env:
        - name: STILLHOUSE_LOG
          value: json
        - name: STILLHOUSE_CACHE
          value: /cache/stillhouse
        - name: HF_HOME
          value: /cache/huggingface
        - name: OMP_NUM_THREADS
          value: '1'
        envFrom:
        - secretRef:
            name: stillhouse
        resources:
          requests:
            cpu: '250m'
            memory: '1Gi'
          limits:
            memory: '4Gi'
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: recipe
          mountPath: /recipe
        - name: scratch
          mountPath: /tmp
        - name: cache
          mountPath: /cache
      volumes:
      - name: recipe
        configMap:
          name: charts-inputs-0430641e-driver-d441811c
      - name: scratch
        emptyDir: {}
      - name: cache
        emptyDir: {}
      serviceAccountName: charts-inputs-0430641e-driver
