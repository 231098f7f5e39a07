---
apiVersion: v1
kind: ConfigMap
metadata:
  name: charts-inputs-0430641e-collect
  labels:
    app.kubernetes.io/name: stillhouse
    app.kubernetes.io/instance: charts-inputs-0430641e
    app.kubernetes.io/component: collect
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
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: charts-inputs-0430641e-collect
  labels:
    app.kubernetes.io/name: stillhouse
    app.kubernetes.io/instance: charts-inputs-0430641e
    app.kubernetes.io/component: collect
  annotations:
    stillhouse/store: s3://stillhouse/store
    stillhouse/spec: '6be21924dfc34b836e7f5a9f42e27076'
spec:
  nprocPerNode: '1'
  runPolicy:
    cleanPodPolicy: Running
    activeDeadlineSeconds: 604800
    ttlSecondsAfterFinished: 604800
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: ExitCode
      template:
        metadata:
          labels:
            app.kubernetes.io/name: stillhouse
            app.kubernetes.io/instance: charts-inputs-0430641e
            app.kubernetes.io/component: collect
        spec:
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
            image: localhost/stillhouse-collect:0.1.0
            command:
            - stillhouse
            args:
            - collect
            - /recipe/recipe.yaml
            env:
            - name: STILLHOUSE_LOG
              value: json
            - name: STILLHOUSE_CACHE
              value: /cache/stillhouse
            - name: HF_HOME
              value: /cache/huggingface
            - name: OMP_NUM_THREADS
              value: '4'
            - name: STILLHOUSE_RESTARTED_BY_CLUSTER
              value: '1'
            - name: STILLHOUSE_METRICS
              value: '0.0.0.0:9400'
            envFrom:
            - secretRef:
                name: stillhouse
            resources:
              requests:
                cpu: '4'
                memory: '32Gi'
                nvidia.com/gpu: '1'
              limits:
                memory: '32Gi'
                nvidia.com/gpu: '1'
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
            - name: shared-memory
              mountPath: /dev/shm
            ports:
            - name: metrics
              containerPort: 9400
          volumes:
          - name: recipe
            configMap:
              name: charts-inputs-0430641e-collect
          - name: scratch
            emptyDir: {}
          - name: cache
            emptyDir: {}
          - name: shared-memory
            emptyDir:
              medium: Memory
              sizeLimit: '8Gi'
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: 130
    Worker:
      replicas: 1
      restartPolicy: ExitCode
      template:
        metadata:
          labels:
            app.kubernetes.io/name: stillhouse
            app.kubernetes.io/instance: charts-inputs-0430641e
            app.kubernetes.io/component: collect
        spec:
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
            image: localhost/stillhouse-collect:0.1.0
            command:
            - stillhouse
            args:
            - collect
            - /recipe/recipe.yaml
            env:
            - name: STILLHOUSE_LOG
              value: json
            - name: STILLHOUSE_CACHE
              value: /cache/stillhouse
            - name: HF_HOME
              value: /cache/huggingface
            - name: OMP_NUM_THREADS
              value: '4'
            - name: STILLHOUSE_RESTARTED_BY_CLUSTER
              value: '1'
            - name: STILLHOUSE_METRICS
              value: '0.0.0.0:9400'
            envFrom:
            - secretRef:
                name: stillhouse
            resources:
              requests:
                cpu: '4'
                memory: '32Gi'
                nvidia.com/gpu: '1'
              limits:
                memory: '32Gi'
                nvidia.com/gpu: '1'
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
            - name: shared-memory
              mountPath: /dev/shm
            ports:
            - name: metrics
              containerPort: 9400
          volumes:
          - name: recipe
            configMap:
              name: charts-inputs-0430641e-collect
          - name: scratch
            emptyDir: {}
          - name: cache
            emptyDir: {}
          - name: shared-memory
            emptyDir:
              medium: Memory
              sizeLimit: '8Gi'
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: 130
