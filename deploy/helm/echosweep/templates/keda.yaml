{{- if .Values.keda.enabled }}
{{- $name := include "echosweep.name" . }}
{{- $connection := dict "address" (printf "%s-redis.%s.svc.%s:6379" $name .Release.Namespace .Values.keda.clusterDomain) }}
{{- if not .Values.redis.bundled }}
{{- with .Values.redis.external }}
{{- $connection = dict "address" (include "echosweep.redisAddress" .) "databaseIndex" (toString .database) "enableTLS" (toString .tls) }}
{{- with .username }}{{ $_ := set $connection "username" . }}{{ end }}
{{- end }}
{{- end -}}
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "echosweep.metadata" (list . "redis") | nindent 2 }}
spec:
  secretTargetRef:
    - parameter: password
      name: {{ include "echosweep.secretName" (list . "redis") | quote }}
      key: redis-password
{{- range $queue, $pool := .Values.workers }}
{{- with $pool.autoscaling }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail (printf "workers.%s.autoscaling.minReplicas is above maxReplicas" $queue) }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "echosweep.metadata" (list $ $queue) | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ $name }}-{{ $queue }}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  {{- if not .minReplicas }}
  pollingInterval: 5
  {{- end }}
  triggers:
    # With no consumer group KEDA reads the stream's length, which counts running work too. A
    # group's lag is 0 while a job runs, and would terminate its worker.
    - type: redis-streams
      authenticationRef:
        name: {{ $name }}-redis
      metadata:
        stream: echosweep-{{ $queue }}:stream
        streamLength: {{ quote .queueLength }}
        {{- toYaml $connection | nindent 8 }}
    {{- if not .minReplicas }}
    # Deferred messages wait in a sorted set, and only a worker moves them back to the stream.
    - type: redis
      authenticationRef:
        name: {{ $name }}-redis
      metadata:
        listName: echosweep-{{ $queue }}:queue
        listLength: {{ quote .queueLength }}
        {{- toYaml $connection | nindent 8 }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
