# Parameter: text. Needs curl.
apiVersion: science.sneaksanddata.com/v1
kind: NexusAlgorithmTemplate
metadata:
  name: word-frequency
spec:
  # A local shard ignores the image, and runs the command in this folder.
  container: {registry: registry.example.com, image: nexus-examples, versionTag: "1"}
  command: sh word_frequency.sh
  computeResources:
    limits: {cpu: 100m, memory: 256Mi}
  runtimeEnvironment:
    deadlineSeconds: 60
    maximumRetries: 1
  errorHandlingBehaviour:
    fatalExitCodes: [2]
