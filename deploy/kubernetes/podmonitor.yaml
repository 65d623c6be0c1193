# For the Prometheus Operator. Add whichever labels your Prometheus selects its monitors by.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: { name: callboard }
spec:
  selector:
    matchLabels: { ray.io/node-type: head }
  podMetricsEndpoints:
    - { port: callboard, interval: 5s }
