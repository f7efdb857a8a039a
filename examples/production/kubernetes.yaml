# The guard beside a model server in one pod. Only the guard's port is exposed.
apiVersion: v1
kind: ConfigMap
metadata:
  name: guardmw
data:
  guardmw.toml: |
    upstream = "http://127.0.0.1:8000"
    retries = 2
    metrics = true
    capture_dir = "/captures"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: model
spec:
  selector:
    matchLabels: {app: model}
  template:
    metadata:
      labels: {app: model}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8400"
        prometheus.io/path: /guardmw/metrics
    spec:
      terminationGracePeriodSeconds: 140  # the guard's 5 s and 120 s, and time for the model to stop
      # With restartPolicy, this runs throughout and is stopped after the guard, so streams can drain.
      # That needs Kubernetes 1.29 or later.
      initContainers:
        - name: model
          restartPolicy: Always
          image: vllm/vllm-openai:v0.33.0
          args: [Qwen/Qwen2.5-7B-Instruct, --host, 127.0.0.1, --enable-auto-tool-choice, --tool-call-parser, hermes]
          resources:
            limits: {nvidia.com/gpu: 1}
      containers:
        - name: guardmw
          image: guardmw  # built from the Dockerfile beside this, and pushed to your registry
          args: [--drain-timeout, 120s]
          env:
            - {name: GUARDMW_CONFIG, value: /etc/guardmw/guardmw.toml}
          ports:
            - {name: http, containerPort: 8400}
          livenessProbe:
            httpGet: {path: /guardmw/health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /guardmw/ready, port: http}
            timeoutSeconds: 3
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}  # until the Service has stopped sending requests here
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1536Mi}  # a process can grow by four times MAX_HELD_BYTES
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/guardmw}
            - {name: captures, mountPath: /captures}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: guardmw}}
        - {name: captures, emptyDir: {sizeLimit: 512Mi}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: model
spec:
  selector: {app: model}
  ports:
    - {name: http, port: 80, targetPort: http}
