- apiVersion: v1
  kind: Pod
  parts: {status: status, resize: "spec.containers[].res", ephemeralcontainers: "spec.ephemeralContainers"}
  seeds:
  - spec:
      containers: &one [{name: web, image: "web:1"}]
  - spec:
      nodeName: w1
      restartPolicy: Never
      activeDeadlineSeconds: 60
      initContainers: [{name: init, image: "init:1"}]
      containers:
      - name: web
        image: web
        ports: [{name: http, containerPort: 80, hostPort: 8080, protocol: UDP, hostIP: 10.0.0.1}]
        resources: {requests: {cpu: 100m, memory: 1Gi}, limits: {cpu: "8", memory: 2Gi}}
        resizePolicy: [{resourceName: cpu, restartPolicy: NotRequired}]
      ephemeralContainers: [{name: debug, image: "debug:1", targetContainerName: web}]
    status:
      phase: Running
      hostIP: 10.0.0.1
      hostIPs: [{ip: 10.0.0.1}]
      podIP: 10.244.0.2
      podIPs: [{ip: 10.244.0.2}, {ip: "fd00::2"}]
      conditions: [{type: Ready, status: "True", observedGeneration: 1}]
      initContainerStatuses: [{name: init, image: "init:1", imageID: "", ready: true, restartCount: 1, state: {terminated: {exitCode: 0}}}]
      containerStatuses:
      - {name: web, image: web, imageID: "", ready: true, restartCount: 2, state: {running: {}}, resources: {requests: {cpu: 100m}},
         lastState: {terminated: {exitCode: 1, finishedAt: "2020-01-01T00:00:00Z"}}, user: {linux: {uid: 1, gid: 1, supplementalGroups: [1]}}}
  - spec:
      containers:
      - name: web
        image: "web:1"
        envFrom: [{prefix: A_, configMapRef: {name: a}}, {secretRef: {name: b}}]
        env:
        - {name: A, value: a}
        - {name: B, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: C, valueFrom: {fieldRef: {fieldPath: "metadata.labels['app']"}}}
        - {name: D, valueFrom: {resourceFieldRef: {resource: limits.cpu, divisor: 1m}}}
        - {name: E, valueFrom: {configMapKeyRef: {name: a, key: k}}}
        - {name: F, valueFrom: {secretKeyRef: {name: a, key: k}}}
  - spec:
      readinessGates: [{conditionType: example.com/open}]
      initContainers:
      - {name: sidecar, image: "sidecar:1", restartPolicy: Always, startupProbe: {grpc: {port: 9}}, lifecycle: {preStop: {tcpSocket: {port: 9}}}}
      - {name: init, image: "init:1"}
      containers:
      - name: web
        image: "web:1"
        livenessProbe: {httpGet: {port: 80, httpHeaders: [{name: X-A, value: a}]}, terminationGracePeriodSeconds: 5}
        readinessProbe: {exec: {command: ["true"]}}
        startupProbe: {tcpSocket: {port: http}}
        lifecycle: {postStart: {httpGet: {port: 80}}, preStop: {sleep: {seconds: 5}}}
    status:
      phase: Pending
      initContainerStatuses:
      - {name: sidecar, image: "sidecar:1", imageID: "", ready: true, started: true, restartCount: 1, state: {running: {}}}
      - {name: init, image: "init:1", imageID: "", ready: false, restartCount: 3, state: {waiting: {reason: CrashLoopBackOff}}}
  - metadata: {labels: {app: web, hash: a}}
    spec:
      containers: *one
      nodeSelector: {disk: ssd}
      schedulingGates: [{name: example.com/wait}]
      tolerations: [{key: a, value: b, effect: NoExecute, tolerationSeconds: 5}, {operator: Exists}]
      topologySpreadConstraints:
      - {maxSkew: 1, topologyKey: zone, whenUnsatisfiable: DoNotSchedule, minDomains: 2, labelSelector: {matchLabels: {app: web}}, matchLabelKeys: [hash]}
  - metadata: {labels: {app: web, hash: a}}
    spec:
      containers: *one
      schedulingGates: [{name: a}]
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - {matchExpressions: [{key: a, operator: In, values: [b]}, {key: size, operator: Gt, values: ["1"]}], matchFields: [{key: metadata.name, operator: In, values: [w1]}]}
          preferredDuringSchedulingIgnoredDuringExecution: [{weight: 1, preference: {matchExpressions: [{key: a, operator: Exists}]}}]
  - metadata: {labels: {app: web, hash: a}}
    spec:
      containers: *one
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
          - {topologyKey: zone, namespaces: [a], labelSelector: {matchExpressions: [{key: app, operator: In, values: [web]}]}, matchLabelKeys: [hash]}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - {weight: 1, podAffinityTerm: {topologyKey: zone, labelSelector: {matchLabels: {app: web}}, namespaceSelector: {}, mismatchLabelKeys: [hash]}}
  - metadata:
      annotations:
        container.apparmor.security.beta.kubernetes.io/web: localhost/web
        seccomp.security.alpha.kubernetes.io/pod: localhost/a.json
        controller.kubernetes.io/pod-deletion-cost: "5"
    spec:
      os: {name: linux}
      hostUsers: false
      securityContext:
        sysctls: [{name: net.core.somaxconn, value: "1"}, {name: kernel.sem, value: "1"}]
        seccompProfile: {type: Localhost, localhostProfile: a.json}
        appArmorProfile: {type: RuntimeDefault}
        supplementalGroups: [1]
      containers:
      - name: web
        image: "web:1"
        securityContext:
          {allowPrivilegeEscalation: false, procMount: Unmasked, capabilities: {add: [NET_ADMIN]}, seccompProfile: {type: RuntimeDefault},
           appArmorProfile: {type: Localhost, localhostProfile: web}}
  - spec:
      os: {name: windows}
      hostNetwork: true
      securityContext: {windowsOptions: {hostProcess: true, runAsUserName: 'NT AUTHORITY\SYSTEM'}}
      containers: [{name: web, image: "web:1", ports: [{containerPort: 80}], securityContext: {windowsOptions: {gmsaCredentialSpecName: a}}}]
  - metadata: {annotations: {kubernetes.io/config.mirror: a}}
    spec:
      nodeName: w1
      containers: *one
      hostAliases: [{ip: 10.0.0.1, hostnames: [a.example]}]
      imagePullSecrets: [{name: a}]
      dnsPolicy: None
      dnsConfig: {nameservers: [10.0.0.1], searches: [example.com], options: [{name: ndots, value: "2"}]}
    status:
      phase: Succeeded
      containerStatuses: [{name: web, image: "web:1", imageID: "", ready: false, restartCount: 0, state: {terminated: {exitCode: 0, reason: Completed}}}]
  - spec:
      resourceClaims: [{name: gpu, resourceClaimTemplateName: a}]
      overhead: {cpu: 10m}
      containers:
      - name: web
        image: "web:1"
        resources: {limits: {memory: 1Gi, hugepages-2Mi: 4Mi, example.com/gpu: "1"}, requests: {example.com/gpu: "1"}, claims: [{name: gpu, request: a}]}
    status: {phase: Failed, reason: Evicted, resourceClaimStatuses: [{name: gpu, resourceClaimName: a}]}
  - spec:
      resources: {limits: {cpu: "2", memory: 1Gi}, requests: {cpu: "1"}}
      containers: [{name: web, image: "web:1", resources: {limits: {cpu: 500m}, requests: {memory: 1Mi}}}]
  - spec:
      volumes: [{name: a}, {name: b, persistentVolumeClaim: {claimName: b}}]
      containers:
      - name: web
        image: "web:1"
        volumeMounts: [{name: a, mountPath: /a, subPath: a, readOnly: true, recursiveReadOnly: Enabled}, {name: a, mountPath: /c, mountPropagation: HostToContainer}]
        volumeDevices: [{name: b, devicePath: /dev/b}]
  - spec:
      serviceAccountName: a
      containers: *one
      volumes:
      - name: a
        projected:
          sources:
          - secret: {name: a, items: [{key: a, path: other}]}
          - configMap: {name: a, items: [{key: a, path: b}]}
          - downwardAPI: {items: [{path: c, fieldRef: {fieldPath: metadata.labels}}]}
          - serviceAccountToken: {path: d}
  - spec:
      containers: *one
      volumes:
      - {name: a, secret: {secretName: a, items: [{key: a, path: a}]}}
      - {name: b, configMap: {name: a, items: [{key: a, path: a}]}}
      - {name: c, downwardAPI: {items: [{path: a, resourceFieldRef: {containerName: web, resource: limits.memory}}]}}
      - {name: d, emptyDir: {sizeLimit: 1Gi}}
      - {name: e, hostPath: {path: /a}}
  - spec:
      containers: *one
      volumes:
      - {name: a, ephemeral: {volumeClaimTemplate: {spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}}}
      - {name: b, csi: {driver: a.example, nodePublishSecretRef: {name: a}}}
      - {name: c, nfs: {server: a, path: /a}}
      - {name: d, iscsi: {targetPortal: a, iqn: "iqn.2001-04.com.example:a", lun: 0}}
      - {name: e, fc: {targetWWNs: [a], lun: 1}}
  - spec:
      containers: *one
      volumes:
      - {name: a, gcePersistentDisk: {pdName: a}}
      - {name: b, awsElasticBlockStore: {volumeID: a}}
      - {name: c, azureDisk: {diskName: a, diskURI: "https://a"}}
      - {name: d, azureFile: {secretName: a, shareName: a}}
      - {name: e, cinder: {volumeID: a}}
      - {name: f, vsphereVolume: {volumePath: a}}
      - {name: g, portworxVolume: {volumeID: a}}
      - {name: h, flexVolume: {driver: a, options: {a: b}}}
  - spec:
      containers: *one
      volumes:
      - {name: a, gitRepo: {repository: a}}
      - {name: b, glusterfs: {endpoints: a, path: a}}
      - {name: c, rbd: {monitors: [a], image: a}}
      - {name: d, cephfs: {monitors: [a]}}
      - {name: e, flocker: {datasetName: a}}
      - {name: f, quobyte: {registry: "a:1", volume: a}}
      - {name: g, photonPersistentDisk: {pdID: a}}
      - {name: h, scaleIO: {gateway: a, system: a, volumeName: a, secretRef: {name: a}}}
      - {name: i, storageos: {volumeName: a}}
