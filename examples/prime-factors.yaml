# Parameter: number. Needs curl and jq.
apiVersion: science.sneaksanddata.com/v1
kind: NexusAlgorithmTemplate
metadata:
  name: prime-factors
spec:
  # A local shard ignores the image, and runs the command in this folder.
  container: {registry: registry.example.com, image: nexus-examples, versionTag: "1"}
  command: sh prime_factors.sh
  computeResources:
    limits: {cpu: 100m, memory: 64Mi}
  runtimeEnvironment:
    deadlineSeconds: 60
  dispatch:
    runners: {max: 2, idleSeconds: 10}
