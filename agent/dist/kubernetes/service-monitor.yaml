# Scrapes the sidecars of sidecar.yaml with the Prometheus Operator.
apiVersion: v1
kind: Service
metadata:
  name: app-connshed
  labels: { app: app, component: connshed }
spec:
  clusterIP: None
  # An overloaded pod may not be ready, and its metrics are still needed.
  publishNotReadyAddresses: true
  selector: { app: app }
  ports:
    - { name: metrics, port: 9478 }
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: app-connshed
spec:
  selector:
    matchLabels: { app: app, component: connshed }
  endpoints:
    # Without honorLabels, the agent's `service` label is renamed to `exported_service`.
    - { port: metrics, interval: 15s, honorLabels: true }
