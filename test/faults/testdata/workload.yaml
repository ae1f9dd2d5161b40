# What runs while the faults strike. IMAGE stands for the demo image.
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 3
  revisionHistoryLimit: 1
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      terminationGracePeriodSeconds: 2
      containers:
        - name: web
          image: IMAGE
          readinessProbe: {httpGet: {path: /healthz, port: 8080}, periodSeconds: 2, timeoutSeconds: 10}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  clusterIP: 10.96.0.101
  selector: {app: web}
  ports: [{port: 80, targetPort: 8080}]
---
# It ignores SIGTERM, so that its successor has every chance to start too soon.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  replicas: 2
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      terminationGracePeriodSeconds: 2
      containers:
        - name: db
          image: IMAGE
          args: [sleep, -ignore-term]
          env: [{name: MEMBER, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
---
# Each pod takes more than half a node, so that one always waits for room.
apiVersion: apps/v1
kind: Deployment
metadata: {name: greedy}
spec:
  replicas: 4
  selector: {matchLabels: {app: greedy}}
  template:
    metadata: {labels: {app: greedy}}
    spec:
      containers:
        - {name: greedy, image: IMAGE, args: [sleep], resources: {requests: {cpu: MOST}}}
