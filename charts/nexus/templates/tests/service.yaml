{{- if include "nexus.isControl" . }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "nexus.name" . }}-test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "nexus.podBasics" . | nindent 2 }}
  restartPolicy: Never
  automountServiceAccountToken: false
  containers:
    - name: test
      {{- include "nexus.containerBasics" . | nindent 6 }}
      command: [python3, -c]
      args:
        - |
          import sys, httpx2
          url, demands_token = sys.argv[1], sys.argv[2] == "true"
          for path, expected in (("/readyz", 200), ("/api/v1/runs", 401 if demands_token else 200)):
              answer = httpx2.get(url + path, timeout=20)
              print(path, answer.status_code, "as expected" if answer.status_code == expected else answer.text)
              if answer.status_code != expected:
                  sys.exit(1)
        - {{ include "nexus.serviceUrl" . }}
        - {{ .Values.auth.enabled | quote }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {memory: 128Mi}
{{- end }}
