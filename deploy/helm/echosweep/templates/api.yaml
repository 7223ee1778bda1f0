{{ include "echosweep.app" (dict "root" . "component" "api" "values" .Values.api) }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "echosweep.metadata" (list . "api") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "echosweep.selector" (list . "api") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
