# Load beyond one machine: eight scans at once, each into its own folder. Afterwards,
#   canary report /data/crowd/* --out report.html
# judges them together, and so finds a canary that went from one pod to another.
apiVersion: v1
kind: ConfigMap
metadata:
  name: canary-crowd
data:
  crowd.toml: |
    [[step]]
    kind = "crowd"
    tenants = 32
    requests = 128
    tokens = "100k"
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: canary-runs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: canary-crowd
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 8
  backoffLimitPerIndex: 0
  template:
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
      containers:
        - name: canary
          image: canary:0.1.0
          args:
            - scan
            - https://llm.example.com/v1
            - --probe=/etc/canary/crowd.toml
            - --budget=15M
            - --out=/data/crowd/$(INDEX)
          env:
            - name: INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          envFrom:
            - secretRef:
                name: canary
          resources:
            requests: {cpu: "1", memory: 256Mi}
            limits: {memory: 512Mi}
          volumeMounts:
            - {name: probe, mountPath: /etc/canary}
            - {name: runs, mountPath: /data}
      volumes:
        - name: probe
          configMap:
            name: canary-crowd
        - name: runs
          persistentVolumeClaim:
            claimName: canary-runs
