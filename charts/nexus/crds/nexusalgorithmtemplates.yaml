apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nexusalgorithmtemplates.science.sneaksanddata.com
spec:
  group: science.sneaksanddata.com
  scope: Namespaced
  names:
    kind: NexusAlgorithmTemplate
    listKind: NexusAlgorithmTemplateList
    plural: nexusalgorithmtemplates
    singular: nexusalgorithmtemplate
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Synced, type: string, jsonPath: '.status.conditions[?(@.type=="Synced")].status'}
        - {name: Image, type: string, jsonPath: .spec.container.image}
        - {name: Version, type: string, jsonPath: .spec.container.versionTag}
        - {name: Workgroup, type: string, jsonPath: .spec.workgroupRef.name}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Why, type: string, priority: 1, jsonPath: '.status.conditions[?(@.status=="False")].message'}
      schema:
        openAPIV3Schema:
          description: How to run one algorithm. The resource's name is the algorithm's name.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [container, command]
              properties:
                container:
                  description: The image is REGISTRY/IMAGE:TAG, and is pulled if not present.
                  type: object
                  required: [registry, image, versionTag]
                  properties:
                    registry: &word {type: string, pattern: '^[!-~]{1,255}$'}
                    image: *word
                    versionTag: {type: string, pattern: '^\w[\w.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?$'}
                    serviceAccountName:
                      description: The pod's service account.
                      type: string
                command:
                  description: Split on single spaces, without a final line break. There is no quoting and no shell.
                  type: string
                  x-kubernetes-validations:
                    - rule: self != '' && !self.startsWith(' ')
                      message: must start with a program's name
                args:
                  description: In an item with sas-uri, %s is the payload's URL; with request-id, the run's id.
                  type: array
                  items: {type: string}
                workgroupRef:
                  description: Chooses the shard, tolerations and affinity. Without one, a run may go to any shard.
                  type: object
                  required: [name]
                  properties:
                    name: {type: string}
                    group: {type: string}
                    kind: {type: string}
                computeResources:
                  type: object
                  properties:
                    limits:
                      description: The container's limits.
                      type: object
                      additionalProperties: &quantity
                        # Only a field without a type takes both 0.5 and 500m.
                        x-kubernetes-preserve-unknown-fields: true
                        pattern: &amount '^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                    requests:
                      description: Its requests. Without them, the limits, with the CPU multiplied by defaultResourceQuota.
                      type: object
                      additionalProperties: *quantity
                    customResources:
                      description: Added to both limits and requests, such as nvidia.com/gpu.
                      type: object
                      additionalProperties: *quantity
                    cpuLimit:
                      description: The older form of limits.cpu, used only without limits.
                      x-kubernetes-preserve-unknown-fields: true
                      pattern: *amount
                    memoryLimit:
                      description: The older form of limits.memory, likewise.
                      x-kubernetes-preserve-unknown-fields: true
                      pattern: *amount
                    defaultResourceQuota:
                      description: Without requests, the share of the CPU limit to request. At most 1, and 0.1 if unset.
                      x-kubernetes-preserve-unknown-fields: true
                runtimeEnvironment:
                  type: object
                  properties:
                    deadlineSeconds:
                      description: The Job's activeDeadlineSeconds, counted from its creation and over all retries.
                      type: integer
                      format: int32
                      minimum: 1
                    maximumRetries:
                      description: The Job's backoffLimit.
                      type: integer
                      format: int32
                      minimum: 0
                    environmentVariables:
                      description: The container's env.
                      type: array
                      items:
                        type: object
                        required: [name]
                        properties:
                          name: &text {type: string}
                          value: *text
                          valueFrom:
                            type: object
                            properties:
                              configMapKeyRef: &key
                                type: object
                                properties: {name: *text, key: *text, optional: &flag {type: boolean}}
                              secretKeyRef: *key
                              fieldRef: {type: object, properties: {apiVersion: *text, fieldPath: *text}}
                              fileKeyRef:
                                type: object
                                properties: {volumeName: *text, path: *text, key: *text, optional: *flag}
                              resourceFieldRef:
                                type: object
                                properties: {containerName: *text, resource: *text, divisor: *quantity}
                    mappedEnvironmentVariables:
                      description: The container's envFrom.
                      type: array
                      items:
                        type: object
                        properties:
                          prefix: *text
                          configMapRef: &source {type: object, properties: {name: *text, optional: *flag}}
                          secretRef: *source
                    annotations:
                      description: Put on the Job and its pods.
                      type: object
                      additionalProperties: {type: string}
                    configurationFileMounts:
                      description: Maps a ConfigMap's name to a volume mount.
                      type: object
                      additionalProperties: &mount
                        type: object
                        required: [name, mountPath]
                        properties:
                          name: *text
                          mountPath: *text
                          bindMountOptions: {type: array, items: *text}
                          mountPropagation: *text
                          readOnly: *flag
                          recursiveReadOnly: *text
                          subPath: *text
                          subPathExpr: *text
                    secretFileMounts:
                      description: Maps a Secret's name to a volume mount.
                      type: object
                      additionalProperties: *mount
                    storageMounts:
                      description: Maps a claim's name, or the word emptyDir, to a volume mount.
                      type: object
                      additionalProperties: *mount
                errorHandlingBehaviour:
                  description: The pod failure policy. Evictions never count as failures.
                  type: object
                  properties:
                    fatalExitCodes:
                      description: These fail the Job at once, even if they are listed as transient too.
                      type: array
                      maxItems: 255
                      items: &code {type: integer, format: int32, minimum: 0}
                    transientExitCodes:
                      description: These are retried, and do not count against maximumRetries.
                      type: array
                      maxItems: 255
                      items: *code
                datadogIntegrationSettings:
                  type: object
                  properties:
                    mountDatadogSocket:
                      description: Mounts the node's /var/run/datadog/.
                      type: boolean
                payloadConfiguration:
                  type: object
                  properties:
                    payloadValidFor:
                      description: How long a reader's payload link lasts, such as 45s or 1h30m. There are no days.
                      type: string
                      pattern: '^(([0-9]+(\.[0-9]*)?|\.[0-9]+)(ns|us|µs|ms|s|m|h))+$'
                    payloadSerializationMode: &mode
                      description: Accepted and without effect, since size decides where a payload is kept.
                      type: string
                      enum: [s3, backend]
                    payloadSerialization: *mode
                dispatch:
                  type: object
                  properties:
                    allowedOverrides:
                      description: What a request may replace beyond the version, resources and limits. With `code`, callers run their own functions, with all that the template can reach.
                      type: array
                      items: {type: string, enum: [image, registry, code]}
                    forbiddenOverrides:
                      description: What a request may not replace, although it otherwise could.
                      type: array
                      items: {type: string, enum: [versionTag, workgroupRef, computeResources, deadlineSeconds, maximumRetries, priority, all]}
                    podTemplate:
                      description: Merged into the pod, in which the run's container is named `algorithm`.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    queues:
                      description: The only queues that may run it.
                      type: array
                      minItems: 1
                      maxItems: 1000
                      items: {type: string, maxLength: 253}
                    queue:
                      description: Where its runs wait, unless a request names another.
                      type: string
                      maxLength: 253
                    priority:
                      description: Higher starts first within the queue, unless a request gives another.
                      type: integer
                      minimum: -1000000
                      maximum: 1000000
                    maxWaitSeconds:
                      description: A run that has not started by then ends SCHEDULING_FAILED.
                      type: integer
                      minimum: 1
                      maximum: 2147483647
                    onLostShard:
                      description: What becomes of a run that has started on a shard which no longer answers.
                      type: string
                      enum: [wait, relaunch]
                    lostShardGraceSeconds:
                      description: How long the shard must have been silent before a relaunch.
                      type: integer
                      minimum: 1
                      maximum: 2147483647
                    parameterSchema:
                      description: A JSON Schema that each run's parameters must meet.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    requireResult:
                      description: Whether a run that exits with code 0 and reports no result is FAILED. By default it is if an argument contains request-id.
                      type: boolean
                    memoizeSeconds:
                      description: For so long, the same configuration and parameters reuse a result.
                      type: integer
                      minimum: 1
                      maximum: 2147483647
                    memoryGrowth:
                      description: A run that is killed for memory is tried again with more. Below max, exit code 137 fails its Job.
                      type: object
                      required: [max]
                      properties:
                        max:
                          description: The most memory that it is given.
                          x-kubernetes-preserve-unknown-fields: true
                        factor:
                          description: How much it grows each time.
                          type: number
                          minimum: 1.1
                          maximum: 16
                    exclusiveCpus:
                      description: So many whole CPUs of its own, on a node with the static CPU policy.
                      type: integer
                      minimum: 1
                      maximum: 4096
                    tier:
                      description: Koordinator's priority class. The tiers mid and batch run on reclaimed capacity.
                      type: string
                      enum: [prod, mid, batch, free]
                    qos:
                      description: Koordinator's QoS class. By default BE, in any tier below prod.
                      type: string
                      enum: [LSE, LSR, LS, BE]
                    fallback:
                      description: Use ordinary resources when its tier has no room.
                      type: boolean
                    preemptible:
                      description: Its runs may be stopped to make room for others. They get SIGTERM and their grace, and run again without spending a retry.
                      type: boolean
                    replicas:
                      description: Makes each run a gang of so many pods, which start, fail and are retried together.
                      type: integer
                      minimum: 1
                      maximum: 256
                    function:
                      description: A Python function, as MODULE:NAME, that warm runners call with each run's parameters. The command is then only the interpreter.
                      type: string
                      pattern: '^\w+(\.\w+)*:\w+(\.\w+)*$'
                    code:
                      description: Code and packages that the image lacks. The image needs python3.
                      type: object
                      properties:
                        path:
                          description: A folder, relative to the template's file, that is shipped with each run. Only for a template that is read from a folder.
                          type: string
                          minLength: 1
                        requirements:
                          description: The packages to install, as the lines of a requirements file.
                          type: array
                          maxItems: 1000
                          items: {type: string, pattern: '^[ -~]+$'}
                    runners:
                      description: Runs are executed by a pool of long-lived Jobs. Without a function, the command speaks the runner protocol itself.
                      type: object
                      properties:
                        min:
                          description: So many runners stay when there is nothing to do. By default 0.
                          type: integer
                          minimum: 0
                          maximum: 10000
                        max:
                          description: The most runners in one pool. By default 8.
                          type: integer
                          minimum: 1
                          maximum: 10000
                        idleSeconds:
                          description: A runner exits when it has had nothing to do for so long. By default 60.
                          type: integer
                          minimum: 0
                          maximum: 2147483647
                        maxRuns:
                          description: A process is replaced when it has executed so many runs. By default it never is.
                          type: integer
                          minimum: 1
                          maximum: 2147483647
            status:
              type: object
              properties:
                conditions:
                  description: Ready, if one of its shards has all that it names; Synced, if all have current copies.
                  type: array
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
                      observedGeneration: {type: integer, format: int64}
                syncedSecrets: &names {type: array, items: {type: string}}
                syncedConfigurations: *names
                syncedToClusters: *names
