{{- range $part := list "auth" "redis" "store" }}
{{- with include "echosweep.secretData" (list $ $part) | fromJson }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "echosweep.metadata" (list $ $part) | nindent 2 }}
type: Opaque
data:
  {{- range $key, $value := . }}
  {{ $key }}: {{ b64enc $value | quote }}
  {{- end }}
{{- end }}
{{- end }}
