{{- /* Rejects values that would install without an error but not have the intended effect. */ -}}
{{- if and .Values.redis.bundled .Values.redis.external.host -}}
  {{- fail "redis.external.host is set: set redis.bundled=false to use it" -}}
{{- end -}}
{{- $location := .Values.store.external.location -}}
{{- if and .Values.store.bundled $location -}}
  {{- fail "store.external.location is set: set store.bundled=false to use it" -}}
{{- end -}}
{{- if hasPrefix "/" $location -}}
  {{- $mounted := false -}}
  {{- range .Values.volumeMounts -}}
    {{- $mounted = or $mounted (hasPrefix (print (clean .mountPath) "/") (print $location "/")) -}}
  {{- end -}}
  {{- if not $mounted -}}
    {{- fail "store.external.location is in none of volumeMounts: all pods must share the store directory" -}}
  {{- end -}}
{{- end -}}
