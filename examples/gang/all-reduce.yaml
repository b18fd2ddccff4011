# Serve this folder with `nexus serve --templates examples/gang --local-slots 3`. Its python3 must have PyTorch.
apiVersion: science.sneaksanddata.com/v1
kind: NexusAlgorithmTemplate
metadata:
  name: all-reduce
spec:
  container: {registry: registry.example.com, image: pytorch, versionTag: "1"}
  command: python3 all_reduce.py
  computeResources:
    limits: {cpu: "1", memory: 1Gi}
  runtimeEnvironment:
    deadlineSeconds: 600
    maximumRetries: 1
  dispatch:
    replicas: 3
    code: {path: .}
