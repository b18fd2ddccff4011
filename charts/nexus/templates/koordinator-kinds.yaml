{{- /* Koordinator would have installed these objects. They outlive the release, since others may have come to use them. */ -}}
{{- if .Values.agent.enabled }}
{{- range $tier, $value := dict "prod" 9000 "mid" 7000 "batch" 5000 "free" 3000 }}
{{- if and $.Values.agent.priorityClasses (include "nexus.isOursToInstall" (list $ "scheduling.k8s.io/v1" "PriorityClass" "" (print "koord-" $tier))) }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: koord-{{ $tier }}
  labels: {{- include "nexus.labels" $ | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
value: {{ $value }}
# Ordinary pods have priority 0, and must not be pushed out for a run.
preemptionPolicy: Never
{{- end }}
{{- end }}
{{- $crd := "noderesourcetopologies.topology.node.k8s.io" }}
{{- if and .Values.agent.crd (include "nexus.isOursToInstall" (list . "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $crd)) }}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ $crd }}
  labels: {{- include "nexus.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
    api-approved.kubernetes.io: unapproved, a minimal stand-in for the kind of this name
spec:
  group: topology.node.k8s.io
  scope: Cluster
  names: {kind: NodeResourceTopology, plural: noderesourcetopologies, singular: noderesourcetopology}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
{{- end }}
{{- end }}
