apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nexusalgorithmworkgroups.science.sneaksanddata.com
spec:
  group: science.sneaksanddata.com
  scope: Namespaced
  names:
    kind: NexusAlgorithmWorkgroup
    listKind: NexusAlgorithmWorkgroupList
    plural: nexusalgorithmworkgroups
    singular: nexusalgorithmworkgroup
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      schema:
        openAPIV3Schema:
          description: Where the algorithms that refer to it run.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              properties:
                cluster:
                  description: The shard that runs its Jobs.
                  type: string
                clusters:
                  description: In place of cluster, several shards to choose from.
                  type: array
                  items: {type: string}
                description: {type: string}
                capabilities:
                  type: object
                  additionalProperties: {type: boolean}
                tolerations:
                  type: array
                  items: &object {type: object, x-kubernetes-preserve-unknown-fields: true}
                affinity: *object
            status: *object
