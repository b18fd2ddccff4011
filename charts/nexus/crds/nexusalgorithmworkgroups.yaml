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
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Synced, type: string, jsonPath: '.status.conditions[?(@.type=="Synced")].status'}
        - {name: Cluster, type: string, jsonPath: .spec.cluster}
        - {name: Clusters, type: string, jsonPath: .spec.clusters}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Why, type: string, priority: 1, jsonPath: '.status.conditions[?(@.status=="False")].message'}
      schema:
        openAPIV3Schema:
          description: Where the algorithms that refer to it run.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              x-kubernetes-validations:
                - rule: has(self.cluster) != (has(self.clusters) && size(self.clusters) > 0)
                  message: give either cluster or clusters
              properties:
                cluster:
                  description: The shard that runs its Jobs.
                  type: string
                  minLength: 1
                clusters:
                  description: In place of cluster, up to 32 shards. A run goes to the one that suits it best.
                  type: array
                  maxItems: 32
                  items: {type: string, minLength: 1}
                description:
                  description: For people only.
                  type: string
                capabilities:
                  description: For people only.
                  type: object
                  additionalProperties: {type: boolean}
                tolerations:
                  description: Copied to the pod.
                  type: array
                  items:
                    type: object
                    properties:
                      key: &text {type: string}
                      operator: *text
                      value: *text
                      effect: *text
                      tolerationSeconds: &whole {type: integer}
                podTemplate:
                  description: Merged into the pod after the template's own `podTemplate`.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                affinity:
                  description: Copied to the pod.
                  type: object
                  properties:
                    nodeAffinity:
                      type: object
                      properties:
                        requiredDuringSchedulingIgnoredDuringExecution:
                          type: object
                          properties:
                            nodeSelectorTerms:
                              type: array
                              items: &nodes
                                type: object
                                properties:
                                  matchExpressions: &requirements
                                    type: array
                                    items:
                                      type: object
                                      properties: {key: *text, operator: *text, values: &texts {type: array, items: *text}}
                                  matchFields: *requirements
                        preferredDuringSchedulingIgnoredDuringExecution:
                          type: array
                          items: {type: object, properties: {weight: *whole, preference: *nodes}}
                    podAffinity: &amongPods
                      type: object
                      properties:
                        requiredDuringSchedulingIgnoredDuringExecution:
                          type: array
                          items: &pods
                            type: object
                            properties:
                              labelSelector: &selector
                                type: object
                                properties:
                                  matchExpressions: *requirements
                                  matchLabels: {type: object, additionalProperties: *text}
                              namespaceSelector: *selector
                              namespaces: *texts
                              matchLabelKeys: *texts
                              mismatchLabelKeys: *texts
                              topologyKey: *text
                        preferredDuringSchedulingIgnoredDuringExecution:
                          type: array
                          items: {type: object, properties: {weight: *whole, podAffinityTerm: *pods}}
                    podAntiAffinity: *amongPods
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
