# One agent for each pod; see docs/deployment.md. Requires Kubernetes 1.29 and cgroup v2.
#
# Pod Security's `baseline` level rejects the agent's capabilities and its hostPath volume, so the
# namespace needs the label pod-security.kubernetes.io/enforce=privileged.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  replicas: 3
  selector:
    matchLabels: { app: app }
  template:
    metadata:
      labels: { app: app }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9478"
    spec:
      containers:
        - name: app
          image: app
          ports:
            - { name: http, containerPort: 8080 }
            - { name: management, containerPort: 8081 }
          # Probes use a port that is never shed. Exempting the node's address is not enough: NodePort
          # traffic is SNATed to it, and behind a mesh all traffic has the proxy's address.
          livenessProbe:
            httpGet: { path: /health, port: management }
          readinessProbe:
            httpGet: { path: /health, port: management }
      initContainers:
        # A native sidecar starts before the app and stops after it. It has no probes, because a
        # container that is not ready takes its pod out of service.
        - name: connshed
          image: connshed
          restartPolicy: Always
          # A container that has exited is not ready either, so the shell restarts a failed agent. An
          # OOM kill would end the shell too; `ulimit -d` (KiB) aborts only the agent before that.
          command:
            - sh
            - -c
            - |
              ulimit -d 131072
              trap 'kill $agent; wait $agent; exit 0' TERM
              while :; do
                connshed "$@" & agent=$!
                wait $agent
                sleep 1
              done
            - sidecar
          args:
            - run
            - --port=8080
            - --cgroup-root=/host/cgroup
            - --metrics-listen=0.0.0.0:9478
            - --log-format=json
          ports:
            - { name: connshed, containerPort: 9478 }
          resources:
            # No CPU limit: a throttled agent fails open during overload. Keep the memory limit above
            # `ulimit -d`, with a margin for the eBPF maps.
            requests: { cpu: 20m, memory: 32Mi }
            limits: { memory: 256Mi }
          securityContext:
            runAsUser: 0
            runAsNonRoot: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, NET_ADMIN, PERFMON]
          volumeMounts:
            - { name: connshed, mountPath: /run/connshed }
            # Request accounting attaches to the app's cgroup, which the sidecar's own tree lacks.
            - { name: cgroup, mountPath: /host/cgroup, readOnly: true }
      volumes:
        - name: connshed
          emptyDir: { medium: Memory, sizeLimit: 1Mi }
        - name: cgroup
          hostPath: { path: /sys/fs/cgroup, type: Directory }
