{{- range $queue, $pool := .Values.workers }}
---
{{ include "echosweep.app" (dict "root" $ "component" $queue "values" $pool) }}
{{- end }}
