{{- if .Values.agent.enabled }}
{{- $agent := .Values.agent }}
{{- $name := printf "%s-agent" (include "nexus.name" .) }}
{{- $role := printf "%s-%s" .Release.Namespace $name }}
{{- $readOnly := "readOnly: true" }}
{{- if semverCompare ">=1.31-0" .Capabilities.KubeVersion.Version }}
{{- $readOnly = "readOnly: true, recursiveReadOnly: IfPossible" }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "nexus.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{- include "nexus.labels" . | nindent 4 }}
rules:
  {{- (.Files.Get "files/roles.yaml" | fromYaml).agent | toYaml | nindent 2 }}
  - {apiGroups: [""], resources: [{{ $agent.kubelet.right }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  labels: {{- include "nexus.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  labels: {{- include "nexus.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "nexus.selector" . | nindent 6 }}
      app.kubernetes.io/component: agent
  template:
    metadata:
      labels:
        {{- include "nexus.labels" . | nindent 8 }}
        app.kubernetes.io/component: agent
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: {{ $agent.priorityClassName | quote }}
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson $agent.nodeSelector }}
      tolerations: {{ toJson $agent.tolerations }}
      # Root owns the kubelet's state file and the cgroups' files. The agent needs no capability.
      securityContext: {runAsUser: 0, runAsGroup: 0, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: agent
          {{- include "nexus.containerBasics" . | nindent 10 }}
          args:
            - agent
            - --node=$(NODE_NAME)
            - --kubelet-url=https://$(NODE_IP):{{ $agent.kubelet.port }}
            - --{{ if not $agent.kubelet.verify }}no-{{ end }}verify-kubelet
            - --kubelet-root=/host/kubelet
            - --cgroup-root=/host/cgroup
            - {{ printf "--mid=%s" (toJson $agent.mid) | quote }}
            - --host=$(POD_IP)
            - --metrics-port=9090
            - --log-format=json
            {{- if $agent.limitMidPods }}
            - --limit-mid-pods
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
          ports: [{name: health, containerPort: 9090}]
          readinessProbe: {tcpSocket: {port: health}, periodSeconds: 5}
          resources: {{ toJson $agent.resources }}
          volumeMounts:
            # The whole folder is mounted, since the kubelet replaces the file.
            - {name: kubelet, mountPath: /host/kubelet, {{ $readOnly }}}
            # These mounts hide the pods' volumes, with their Secrets, and the staged persistent volumes.
            - {name: nothing, mountPath: /host/kubelet/pods, readOnly: true}
            - {name: nothing, mountPath: /host/kubelet/plugins, readOnly: true}
            - {name: cgroup, mountPath: /host/cgroup, {{ ternary "readOnly: false" $readOnly $agent.limitMidPods }}}
      volumes:
        - {name: kubelet, hostPath: {path: {{ $agent.kubelet.root | quote }}, type: Directory}}
        - {name: nothing, emptyDir: {}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
{{- end }}
