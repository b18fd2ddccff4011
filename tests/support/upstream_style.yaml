# The forms that existing installations have, between them using every field.
apiVersion: science.sneaksanddata.com/v1
kind: NexusAlgorithmTemplate
metadata: {name: new-form, namespace: nexus}
spec:
  container: {registry: example.test/team, image: pricing, versionTag: "3.10", serviceAccountName: pricer}
  command: python -u
  args: [main.py, "--sas-uri=%s", "--request-id=%s", "--format=%s"]
  workgroupRef: {name: gpu-pool, group: science.sneaksanddata.com, kind: NexusAlgorithmWorkgroup}
  computeResources:
    cpuLimit: "1"
    memoryLimit: 1Gi
    defaultResourceQuota: "0.5"
    limits: {cpu: "8", memory: 16Gi}
    requests: {cpu: 2500m, memory: 12Gi}
    customResources: {nvidia.com/gpu: "2"}
  payloadConfiguration: {payloadValidFor: 1h30m, payloadSerialization: s3}
  runtimeEnvironment:
    deadlineSeconds: 900
    maximumRetries: 3
    annotations: {example.test/owner: pricing}
    environmentVariables:
      - {name: NEXUS__CLIENT__RECEIVER, value: "https://old.example.test"}
      - {name: PASSWORD, valueFrom: {secretKeyRef: {name: prices, key: password}}}
    mappedEnvironmentVariables:
      - configMapRef: {name: tuning}
    configurationFileMounts:
      price-lists: {name: lists, mountPath: /etc/lists, readOnly: true}
    secretFileMounts:
      client-certificate: {name: certificate, mountPath: /etc/tls}
    storageMounts:
      emptyDir: {name: work, mountPath: /work-area}
      shared-models: {name: models, mountPath: /models, mountPropagation: HostToContainer}
  errorHandlingBehaviour: {fatalExitCodes: [137, 0, 2, 2], transientExitCodes: [75]}
  datadogIntegrationSettings: {mountDatadogSocket: true}
---
apiVersion: science.sneaksanddata.com/v1
kind: NexusAlgorithmTemplate
metadata: {name: old-form, namespace: nexus}
spec:
  container: {registry: example.test/team, image: counting, versionTag: "1.0.0"}
  command: python main.py
  args: ["--sas-uri=%s", "--request-id=%s"]
  workgroupRef: {name: gpu-pool, group: science.sneaksanddata.com/v1, kind: NexusAlgorithmWorkgroup}
  computeResources: {cpuLimit: "2", memoryLimit: 512Mi}
  runtimeEnvironment: {deadlineSeconds: 300}
  datadogIntegrationSettings: {mountDatadogSocket: false}
---
apiVersion: science.sneaksanddata.com/v1
kind: NexusAlgorithmWorkgroup
metadata: {name: gpu-pool, namespace: nexus}
spec:
  description: The nodes with accelerators
  cluster: east
  capabilities: {gpu: true}
  tolerations:
    - {key: example.test/gpu, operator: Exists, effect: NoSchedule}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: example.test/pool, operator: In, values: [gpu]}
