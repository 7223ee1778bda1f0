{{/* The name is truncated so that it stays valid with the suffixes of the chart, Kubernetes and KEDA. */}}
{{- define "echosweep.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (and (contains "echosweep" $name) (regexMatch "^[a-z]" $name)) -}}
{{- $name = printf "echosweep-%s" $name -}}
{{- end -}}
{{- if gt (len $name) 40 -}}
{{- $name = printf "%s-%s" (trunc 33 $name) (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "echosweep.release" -}}
app.kubernetes.io/name: echosweep
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The following templates take a list: the root, then a component's name. */}}
{{- define "echosweep.selector" -}}
{{ include "echosweep.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "echosweep.metadata" -}}
{{- $root := first . -}}
name: {{ include "echosweep.name" $root }}-{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "echosweep.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}
