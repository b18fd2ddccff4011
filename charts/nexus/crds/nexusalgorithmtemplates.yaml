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
                  type: object
                  required: [registry, image, versionTag]
                  properties:
                    registry: {type: string}
                    image: {type: string}
                    versionTag: {type: string}
                    serviceAccountName: {type: string}
                command:
                  description: Split on single spaces. There is no quoting and no shell.
                  type: string
                args:
                  description: In an item with sas-uri, %s is the payload's address; with request-id, the run's id.
                  type: array
                  items: {type: string}
                workgroupRef:
                  description: Where it runs. Without one, on any shard.
                  type: object
                  required: [name]
                  properties:
                    name: {type: string}
                    group: {type: string}
                    kind: {type: string}
                computeResources:
                  type: object
                  properties:
                    limits: &quantities
                      type: object
                      additionalProperties: &quantity {x-kubernetes-int-or-string: true}
                    requests: *quantities
                    customResources: *quantities
                    cpuLimit: *quantity
                    memoryLimit: *quantity
                    defaultResourceQuota:
                      description: Without requests, the share of the CPU limit to request. 0.1 if unset.
                      type: string
                runtimeEnvironment:
                  type: object
                  properties:
                    deadlineSeconds: &integer {type: integer, format: int32}
                    maximumRetries: *integer
                    environmentVariables: &objects
                      type: array
                      items: &object {type: object, x-kubernetes-preserve-unknown-fields: true}
                    mappedEnvironmentVariables: *objects
                    annotations:
                      type: object
                      additionalProperties: {type: string}
                    configurationFileMounts: &mounts
                      type: object
                      additionalProperties: *object
                    secretFileMounts: *mounts
                    storageMounts: *mounts
                errorHandlingBehaviour:
                  type: object
                  properties:
                    fatalExitCodes: &integers {type: array, items: *integer}
                    transientExitCodes: *integers
                datadogIntegrationSettings:
                  type: object
                  properties:
                    mountDatadogSocket: {type: boolean}
                payloadConfiguration:
                  type: object
                  properties:
                    payloadValidFor: {type: string}
                    payloadSerializationMode: &mode {type: string, enum: [s3, backend]}
                    payloadSerialization: *mode
                dispatch:
                  type: object
                  properties:
                    allowedOverrides:
                      description: What a request may replace beyond the version, resources and limits.
                      type: array
                      items: {type: string, enum: [image, registry]}
            status: *object
