apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queues.nexus.runs
spec:
  group: nexus.runs
  scope: Namespaced
  names:
    kind: Queue
    listKind: QueueList
    plural: queues
    singular: queue
    shortNames: [nexusqueue]
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Weight, type: number, jsonPath: .spec.weight}
        - {name: Max-Running, type: integer, jsonPath: .spec.maxRunning}
        - {name: Quota, type: string, jsonPath: .spec.quota}
        - {name: Jobs-Namespace, type: string, jsonPath: .spec.namespace}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Where runs wait, and how much of the fleet they may have. `nexus queues` shows its use.
          type: object
          properties:
            spec:
              type: object
              properties:
                weight:
                  description: Its share, against those of the other queues that have runs waiting.
                  type: number
                  minimum: 0  # A fraction here would be rounded down before a whole number is compared with it.
                  exclusiveMinimum: true
                  maximum: 1000000
                maxRunning:
                  description: How many of its runs may have a shard at once.
                  type: integer
                  format: int32
                  minimum: 0
                namespace:
                  description: The namespace of its Jobs and their Secrets, on every shard.
                  type: string
                  maxLength: 63
                  pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?$'
                workgroups:
                  description: The only workgroups that it may use. A template that names none gets the first.
                  type: array
                  minItems: 1
                  maxItems: 1000
                  items: {type: string, maxLength: 253}
                algorithms:
                  description: The only templates that it may run.
                  type: array
                  minItems: 1
                  maxItems: 1000
                  items: {type: string, maxLength: 253}
                quota:
                  description: The most that those runs may request together, by resource.
                  type: object
                  additionalProperties:
                    x-kubernetes-preserve-unknown-fields: true  # Only a field without a type takes both 0.5 and 500m.
                    pattern: '^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
                guaranteed:
                  description: What it may take back from other queues' preemptible runs, whatever the weights. `pods` counts runs, each member of a gang too.
                  type: object
                  additionalProperties:
                    x-kubernetes-preserve-unknown-fields: true  # Only a field without a type takes both 0.5 and 500m.
                    pattern: '^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$'
