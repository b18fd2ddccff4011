apiVersion: science.sneaksanddata.com/v1
kind: NexusAlgorithmTemplate
metadata:
  name: "__NAME__"
spec:
  # For a cluster, build the Dockerfile and name its image here.
  # A local shard imports the function from this folder.
  container: {registry: registry.example.com, image: "__NAME__", versionTag: "1"}
  command: python3
  computeResources:
    limits: {cpu: "1", memory: 256Mi}
  runtimeEnvironment:
    deadlineSeconds: 600
  dispatch:
    function: algorithm:solve
    parameterSchema:
      type: object
      required: [monthly, years]
      additionalProperties: false
      properties:
        monthly: {type: number, minimum: 0, description: Saved each month.}
        years: {type: integer, minimum: 1}
        growth: {type: number, default: 0.05, description: The mean yearly return.}
        volatility: {type: number, minimum: 0, default: 0.15}
