{{/*
The part of every pod template that precedes its containers. Takes root, component, values (the
component's own) and secrets (the Secrets whose change must restart the pod).
*/}}
{{- define "echosweep.pod" -}}
{{- $root := .root -}}
{{- $secrets := "" -}}
{{- range .secrets }}{{ $secrets = print $secrets (include "echosweep.secretData" (list $root .)) }}{{ end -}}
{{- $selector := include "echosweep.selector" (list $root .component) | fromYaml -}}
metadata:
  labels:
    {{- merge (dict) $selector (.values.podLabels | default dict) | toYaml | nindent 4 }}
  annotations:
    {{- merge (dict "checksum/secrets" (sha256sum $secrets)) (.values.podAnnotations | default dict) (.annotations | default dict) | toYaml | nindent 4 }}
spec:
  automountServiceAccountToken: false
  # A Service named echosweep-redis would set ECHOSWEEP_REDIS_PORT, and other names could override settings.
  enableServiceLinks: false
  securityContext:
    {{- toYaml $root.Values.podSecurityContext | nindent 4 }}
  {{- with $root.Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- with pick .values "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "echosweep.securityContext" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
