{{/* The argument of each template is a list: the root context, then auth, redis or store. */}}
{{- define "echosweep.secretName" -}}
{{- $root := first . -}}
{{- (get $root.Values (last .)).existingSecret | default (printf "%s-%s" (include "echosweep.name" $root) (last .)) -}}
{{- end }}

{{/*
A Secret's content as JSON, or {} if the chart does not create it. An unset value is read from the
cluster, or else generated. The result is memoised, so that every template gets the same value.
*/}}
{{- define "echosweep.secretData" -}}
{{- $root := first . -}}
{{- $component := last . -}}
{{- $values := get $root.Values $component -}}
{{- $cacheKey := printf "secretData.%s" $component -}}
{{- if not (hasKey $root $cacheKey) -}}
  {{- $data := dict -}}
  {{- $existingSecret := dict -}}
  {{- $defaultName := printf "%s-%s" (include "echosweep.name" $root) $component -}}
  {{- if has ($values.existingSecret | default "") (list "" $defaultName) -}}
    {{- $existingSecret = lookup "v1" "Secret" $root.Release.Namespace $defaultName -}}
  {{- end -}}
  {{- if $values.existingSecret -}}
    {{- if eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $existingSecret) $root.Release.Name -}}
      {{- fail (printf "%s.existingSecret names the chart's own Secret, which this upgrade would delete: leave it unset, or copy the Secret to another name" $component) -}}
    {{- end -}}
  {{- else -}}
    {{- $existingData := dict -}}
    {{- range $key, $value := $existingSecret.data }}{{ $_ := set $existingData $key (b64dec $value) }}{{ end -}}
    {{- if eq $component "auth" -}}
      {{- $data = dict "api-keys" (coalesce $values.apiKeys (get $existingData "api-keys") (printf "default:%s" (randAlphaNum 40))) -}}
    {{- else if eq $component "redis" -}}
      {{- $password := $values.password -}}
      {{- if $values.bundled -}}
        {{- $password = coalesce $password (get $existingData "redis-password") (randAlphaNum 40) -}}
      {{- end -}}
      {{- $password = required "set redis.password or redis.existingSecret: whoever can write to Redis can run code in the workers" $password -}}
      {{- $data = dict "redis-password" $password "redis-url" (include "echosweep.redisUrl" (list $root $password)) -}}
    {{- else if $values.bundled -}}
      {{- $id := coalesce $values.accessKeyId (get $existingData "access-key-id") (randAlphaNum 20) -}}
      {{- $secret := coalesce $values.secretAccessKey (get $existingData "secret-access-key") (randAlphaNum 40) -}}
      {{- $data = dict "access-key-id" $id "secret-access-key" $secret -}}
    {{- else if or $values.accessKeyId $values.secretAccessKey -}}
      {{- $message := "set both store.accessKeyId and store.secretAccessKey, or neither" -}}
      {{- $data = dict "access-key-id" (required $message $values.accessKeyId) "secret-access-key" (required $message $values.secretAccessKey) -}}
    {{- end -}}
  {{- end -}}
  {{- $_ := set $root $cacheKey $data -}}
{{- end -}}
{{- get $root $cacheKey | toJson -}}
{{- end }}

{{/* The arguments are the root context and the password. */}}
{{- define "echosweep.redisUrl" -}}
{{- $root := first . -}}
{{- $redis := $root.Values.redis -}}
{{- $password := urlquery (last .) | replace "+" "%20" -}}
{{- if $redis.bundled -}}
redis://:{{ $password }}@{{ include "echosweep.name" $root }}-redis:6379/0
{{- else -}}
{{- with $redis.external -}}
redis{{ if .tls }}s{{ end }}://{{ urlquery .username | replace "+" "%20" }}:{{ $password }}@{{ include "echosweep.redisAddress" . }}/{{ .database }}
{{- end -}}
{{- end -}}
{{- end }}

{{/* The argument is the value redis.external. */}}
{{- define "echosweep.redisAddress" -}}
{{- required "set redis.external.host, or redis.bundled=true" .host }}:{{ .port -}}
{{- end }}

{{/* Takes the root, the Secret's component, its key, and the environment variable's name. */}}
{{- define "echosweep.secretEnv" -}}
- name: {{ index . 3 }}
  valueFrom:
    secretKeyRef:
      name: {{ include "echosweep.secretName" (slice . 0 2) | quote }}
      key: {{ index . 2 }}
{{- end }}

{{- define "echosweep.storeCredentials" -}}
{{ include "echosweep.secretEnv" (list . "store" "access-key-id" "AWS_ACCESS_KEY_ID") }}
{{ include "echosweep.secretEnv" (list . "store" "secret-access-key" "AWS_SECRET_ACCESS_KEY") }}
{{- end }}
