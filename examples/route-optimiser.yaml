# Parameters, all optional: orders (a CSV file), capacity_kg, shift_minutes, seed.
apiVersion: science.sneaksanddata.com/v1
kind: NexusAlgorithmTemplate
metadata:
  name: route-optimiser
spec:
  # A local shard ignores the image, and runs the command in this folder.
  container: {registry: registry.example.com, image: nexus-examples, versionTag: "1"}
  command: python3 route_optimiser.py
  computeResources:
    limits: {cpu: "1", memory: 256Mi}
  runtimeEnvironment:
    deadlineSeconds: 300
    maximumRetries: 1
  errorHandlingBehaviour:
    fatalExitCodes: [2]
