# One of these for each worker, HOST: a pod that only a fault may disturb, and a Service that leads to it alone.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: steady-HOST}
spec:
  selector: {matchLabels: {app: steady, host: HOST}}
  template:
    metadata: {labels: {app: steady, host: HOST, owned: "true"}}
    spec:
      nodeSelector: {kubernetes.io/hostname: HOST}
      containers:
        - name: steady
          image: IMAGE
          readinessProbe: {httpGet: {path: /healthz, port: 8080}, periodSeconds: 2, timeoutSeconds: 10}
---
apiVersion: v1
kind: Service
metadata: {name: steady-HOST}
spec:
  clusterIP: ADDRESS
  selector: {app: steady, host: HOST}
  ports: [{port: 80, targetPort: 8080}]
