- apiVersion: v1
  kind: PersistentVolumeClaim
  parts: &status {status: status}
  seeds:
  - spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}, dataSource: {kind: PersistentVolumeClaim, name: a}}
  - spec:
      {accessModes: [ReadWriteOncePod], resources: {requests: {storage: 2Gi}}, volumeName: a, storageClassName: a, volumeAttributesClassName: a,
       dataSourceRef: {apiGroup: example.com, kind: Backup, name: a}}
    status:
      {phase: Bound, accessModes: [ReadWriteOncePod], capacity: {storage: 1Gi}, currentVolumeAttributesClassName: a,
       allocatedResources: {storage: 2Gi}, allocatedResourceStatuses: {storage: NodeResizePending}}
- apiVersion: v1
  kind: PersistentVolume
  cluster: true
  parts: *status
  seeds:
  - spec:
      <<: &sized {capacity: {storage: 1Gi}, accessModes: [ReadWriteOnce]}
      claimRef: {namespace: a, name: b}
      volumeAttributesClassName: a
      csi: {driver: a.example, volumeHandle: a, nodePublishSecretRef: {name: a, namespace: a}}
    status: {phase: Bound}
  - spec: {<<: *sized, local: {path: /a}, nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: a, operator: In, values: [b]}]}]}}}
  - spec: {<<: *sized, hostPath: {path: /}}
  - spec: {<<: *sized, nfs: {server: a, path: /a}}
  - spec: {<<: *sized, iscsi: {targetPortal: a, iqn: "iqn.2001-04.com.example:a", lun: 0}}
  - spec: {<<: *sized, rbd: {monitors: [a], image: a}}
  - spec: {<<: *sized, cinder: {volumeID: a}}
  - spec: {<<: *sized, azureFile: {secretName: a, shareName: a}}
  - spec: {<<: *sized, glusterfs: {endpoints: a, path: a}}
  - spec: {<<: *sized, storageos: {volumeName: a}}
- apiVersion: storage.k8s.io/v1
  kind: StorageClass
  cluster: true
  seeds:
  - metadata: {annotations: {storageclass.kubernetes.io/is-default-class: "true"}}
    provisioner: example.com/a
    parameters: {a: b}
    allowedTopologies: [{matchLabelExpressions: [{key: zone, values: [a]}]}]
- apiVersion: storage.k8s.io/v1
  kind: VolumeAttributesClass
  cluster: true
  seeds:
  - {driverName: a.example, parameters: {a: b}}
- apiVersion: storage.k8s.io/v1
  kind: CSIDriver
  cluster: true
  seeds:
  - spec: {tokenRequests: [{audience: a, expirationSeconds: 600}]}
- apiVersion: storage.k8s.io/v1
  kind: CSINode
  cluster: true
  seeds:
  - spec: {drivers: [{name: a.example, nodeID: a, topologyKeys: [zone], allocatable: {count: 1}}]}
- apiVersion: storage.k8s.io/v1
  kind: CSIStorageCapacity
  seeds:
  - {storageClassName: a, capacity: 1Gi, nodeTopology: {matchLabels: {zone: a}}}
- apiVersion: storage.k8s.io/v1
  kind: VolumeAttachment
  cluster: true
  parts: *status
  seeds:
  - spec: {attacher: a.example, nodeName: w1, source: {persistentVolumeName: a}}
    status: {attached: true, attachError: {message: a}}
  - spec: {attacher: a.example, nodeName: w1, source: {inlineVolumeSpec: {accessModes: [ReadWriteOnce], csi: {driver: a.example, volumeHandle: a}}}}
- apiVersion: resource.k8s.io/v1
  kind: DeviceClass
  cluster: true
  seeds:
  - spec: {selectors: [{cel: {expression: 'device.driver == "a"'}}], config: [&config {opaque: {driver: a.example, parameters: {a: 1}}}]}
- apiVersion: resource.k8s.io/v1
  kind: ResourceSlice
  cluster: true
  seeds:
  - spec:
      driver: a.example
      nodeName: w1
      pool: &pool {name: a/b, generation: 1, resourceSliceCount: 1}
      devices: [{name: gpu, attributes: {model: {string: a}, a.example/firmware: {version: 1.2.3}}, capacity: {memory: {value: 1Gi}}}]
  - spec: {driver: a.example, pool: *pool, nodeSelector: {nodeSelectorTerms: [{matchExpressions: [{key: a, operator: Exists}]}]}}
- apiVersion: resource.k8s.io/v1
  kind: ResourceClaim
  parts: *status
  seeds:
  - spec:
      devices:
        requests: [&gpu {name: gpu, exactly: {deviceClassName: a}}, {name: nic, firstAvailable: [{name: a, deviceClassName: a, allocationMode: All}]}]
        constraints: [{requests: [gpu, nic/a], matchAttribute: a.example/numa}]
        config: [*config]
  - spec: {devices: {requests: [*gpu]}}
    status:
      allocation: {devices: {results: [{request: gpu, driver: a.example, pool: a, device: a}]}}
      reservedFor: [{resource: pods, name: a, uid: a}]
      devices: [{driver: a.example, pool: a, device: a, data: {a: 1}, networkData: {ips: [10.0.0.1/24]}}]
- apiVersion: resource.k8s.io/v1
  kind: ResourceClaimTemplate
  seeds:
  - spec: {metadata: {labels: {a: b}}, spec: {devices: {requests: [*gpu]}}}
