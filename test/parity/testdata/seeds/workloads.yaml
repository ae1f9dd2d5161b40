- apiVersion: v1
  kind: PodTemplate
  seeds:
  - template: &template
      metadata: {labels: {app: web}}
      spec: {containers: [{name: web, image: "web:1"}]}
- apiVersion: v1
  kind: ReplicationController
  key: controllers
  parts: &status {status: status}
  seeds:
  - spec: {template: *template}
    status: &counts {replicas: 3, readyReplicas: 2, availableReplicas: 1}
  - spec: {replicas: 2, selector: {app: web}, template: *template}
- apiVersion: apps/v1
  kind: ReplicaSet
  parts: *status
  seeds:
  - spec: {selector: &selector {matchLabels: {app: web}}, template: *template}
    status: *counts
- apiVersion: apps/v1
  kind: Deployment
  parts: *status
  seeds:
  - spec: {selector: *selector, template: *template, strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}}
    status: {replicas: 3, updatedReplicas: 2, readyReplicas: 2, availableReplicas: 1, collisionCount: 2}
  - spec: {replicas: 2, selector: {matchExpressions: [{key: app, operator: In, values: [web]}]}, template: *template, strategy: {type: Recreate}}
- apiVersion: apps/v1
  kind: DaemonSet
  parts: *status
  seeds:
  - spec: {selector: *selector, template: *template, updateStrategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}}
    status: {currentNumberScheduled: 3, desiredNumberScheduled: 4, numberMisscheduled: 0, numberReady: 2, collisionCount: 2}
  - spec: {selector: *selector, template: *template, updateStrategy: {type: OnDelete}}
- apiVersion: apps/v1
  kind: StatefulSet
  parts: *status
  seeds:
  - spec:
      selector: *selector
      serviceName: web
      template:
        metadata: {labels: {app: web}}
        spec: {containers: [{name: web, image: "web:1", volumeMounts: [{name: data, mountPath: /data}]}]}
      volumeClaimTemplates: [{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}]
    status: {replicas: 3, readyReplicas: 2, availableReplicas: 1, collisionCount: 2}
  - spec: {selector: *selector, template: *template, updateStrategy: {type: OnDelete}}
- apiVersion: apps/v1
  kind: ControllerRevision
  seeds:
  - metadata: {ownerReferences: [{apiVersion: apps/v1, kind: DaemonSet, name: a, uid: a, controller: true}]}
    revision: 1
    data: {spec: {a: 1}}
- apiVersion: batch/v1
  kind: Job
  parts: *status
  seeds:
  - spec:
      template: &ending {spec: {restartPolicy: Never, containers: [{name: web, image: "web:1"}]}}
    status: {active: 1, failed: 1, startTime: "2020-01-01T00:00:00Z", uncountedTerminatedPods: {succeeded: [a]}}
  - spec:
      template: *ending
      completionMode: Indexed
      completions: 5
      parallelism: 5
      backoffLimitPerIndex: 1
      maxFailedIndexes: 2
      managedBy: example.com/queue
      successPolicy: {rules: [{succeededIndexes: "0,2-3", succeededCount: 2}]}
      podFailurePolicy:
        rules:
        - {action: FailIndex, onExitCodes: {containerName: web, operator: In, values: [1, 2]}}
        - {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}
    status:
      {succeeded: 2, completedIndexes: "0,2", failedIndexes: "4", startTime: "2020-01-01T00:00:00Z", completionTime: "2020-01-01T00:01:00Z",
       conditions: [{type: SuccessCriteriaMet, status: "True"}, {type: Complete, status: "True"}]}
  - spec:
      suspend: true
      parallelism: 2
      manualSelector: true
      selector: *selector
      template: {metadata: {labels: {app: web}}, spec: {restartPolicy: OnFailure, nodeSelector: {a: b}, containers: [{name: web, image: "web:1"}]}}
- apiVersion: batch/v1
  kind: CronJob
  parts: *status
  seeds:
  - spec: {schedule: "*/5 * * * *", timeZone: UTC, jobTemplate: {spec: {template: *ending}}}
    status: {active: [{name: a}], lastScheduleTime: "2020-01-01T00:00:00Z"}
- apiVersion: autoscaling/v2
  kind: HorizontalPodAutoscaler
  parts: *status
  seeds:
  - spec: {scaleTargetRef: &target {apiVersion: apps/v1, kind: Deployment, name: web}, maxReplicas: 5}
    status:
      desiredReplicas: 2
      currentMetrics: [{type: Resource, resource: {name: cpu, current: {averageUtilization: 50, averageValue: 1m}}}]
      conditions: [{type: AbleToScale, status: "True", lastTransitionTime: "2020-01-01T00:00:00Z"}]
  - spec:
      scaleTargetRef: *target
      maxReplicas: 5
      behavior: {scaleUp: {policies: [{type: Pods, value: 1, periodSeconds: 60}]}}
      metrics:
      - {type: Object, object: {describedObject: {kind: Service, name: a}, metric: {name: a}, target: {type: Value, value: "1"}}}
      - {type: External, external: {metric: {name: a}, target: {type: AverageValue, averageValue: "1"}}}
      - {type: Pods, pods: {metric: {name: a}, target: {type: AverageValue, averageValue: "1"}}}
      - {type: Resource, resource: {name: memory, target: {type: AverageValue, averageValue: 1Gi}}}
      - {type: ContainerResource, containerResource: {name: cpu, container: web, target: {type: Utilization, averageUtilization: 50}}}
- apiVersion: autoscaling/v1
  kind: HorizontalPodAutoscaler
  parts: *status
  seeds:
  - spec: {scaleTargetRef: *target, maxReplicas: 5, targetCPUUtilizationPercentage: 50}
    status: {currentReplicas: 1, desiredReplicas: 2, currentCPUUtilizationPercentage: 60}
  - metadata:
      annotations:
        autoscaling.alpha.kubernetes.io/metrics: '[{"type":"Pods","pods":{"metricName":"a","targetAverageValue":"1"}}]'
        autoscaling.alpha.kubernetes.io/behavior: '{"ScaleUp":{"StabilizationWindowSeconds":5,"SelectPolicy":"Min","Policies":[{"Type":"Pods","Value":1,"PeriodSeconds":60}]}}'
    spec: {scaleTargetRef: *target, maxReplicas: 5}
- apiVersion: policy/v1
  kind: PodDisruptionBudget
  parts: *status
  seeds:
  - spec: {minAvailable: 1, selector: *selector}
    status:
      {disruptionsAllowed: 1, currentHealthy: 2, desiredHealthy: 1, expectedPods: 2,
       conditions: [{type: DisruptionAllowed, status: "True", reason: Enough, message: "", lastTransitionTime: "2020-01-01T00:00:00Z"}]}
  - spec: {maxUnavailable: 10%}
