{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $bundled := dict }}
{{- if .Values.redis.bundled }}{{ $_ := set $bundled "redis" 6379 }}{{ end }}
{{- if .Values.store.bundled }}{{ $_ := set $bundled "store" 8333 }}{{ end }}
{{- /* The chart cannot know the addresses of an external Redis or store. */}}
{{- $closed := or (eq (len $bundled) 2) $policy.egress }}
{{- $apps := list "api" "segment" "reconstruct" }}
{{- range $app := $apps }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "echosweep.metadata" (list $ $app) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "echosweep.selector" (list $ $app) | nindent 6 }}
  policyTypes: [Ingress{{ if $closed }}, Egress{{ end }}]
  {{- if or (eq $app "api") $policy.metricsFrom }}
  ingress:
    {{- if eq $app "api" }}
    - ports: [{port: 8000}]
      {{- with $policy.apiFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
    {{- with $policy.metricsFrom }}
    - ports: [{port: 9090}]
      from: {{ toJson . }}
    {{- end }}
  {{- end }}
  {{- if $closed }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- range $part, $port := $bundled }}
    - ports: [{port: {{ $port }}}]
      to:
        - podSelector:
            matchLabels:
              {{- include "echosweep.selector" (list $ $part) | nindent 14 }}
    {{- end }}
    {{- with $policy.egress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $part, $port := $bundled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "echosweep.metadata" (list $ $part) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "echosweep.selector" (list $ $part) | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: {{ $port }}}]
      from:
        {{- range $apps }}
        - podSelector:
            matchLabels:
              {{- include "echosweep.selector" (list $ .) | nindent 14 }}
        {{- end }}
        {{- if and (eq $part "redis") $.Values.keda.enabled }}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ quote $.Values.keda.namespace }}
        {{- end }}
{{- end }}
{{- end }}
