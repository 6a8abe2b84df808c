# Needs the image from ../Dockerfile, and a secret `canary` that holds CANARY_API_KEY.
apiVersion: v1
kind: ConfigMap
metadata:
  name: canary
data:
  watch.toml: |
    state = "/data/state"

    [[target]]
    name = "glm"
    url = "https://llm.example.com/v1"
    pool = 681_280
    daily_budget = "50M"
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: canary-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: canary
spec:
  schedule: "17 * * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0 # a failed job is a verdict; do not scan again
      template:
        spec:
          restartPolicy: Never
          securityContext:
            runAsNonRoot: true
            fsGroup: 10001
          containers:
            - name: canary
              image: canary:0.1.0
              args: [watch, /etc/canary/watch.toml, --once]
              envFrom:
                - secretRef:
                    name: canary
              resources:
                requests: {cpu: 250m, memory: 128Mi}
                limits: {memory: 512Mi}
              volumeMounts:
                - {name: config, mountPath: /etc/canary}
                - {name: state, mountPath: /data}
          volumes:
            - name: config
              configMap:
                name: canary
            - name: state
              persistentVolumeClaim:
                claimName: canary-state
