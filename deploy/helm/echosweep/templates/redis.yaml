{{- if .Values.redis.bundled }}
{{- $self := list . "redis" -}}
# A StatefulSet, because two concurrent Redis pods would split the queue.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "echosweep.metadata" $self | nindent 2 }}
spec:
  serviceName: {{ include "echosweep.name" . }}-redis
  replicas: 1
  # Otherwise a pod that never became ready blocks the upgrade that would fix it.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "echosweep.selector" $self | nindent 6 }}
  template:
    {{- include "echosweep.pod" (dict "root" . "component" "redis" "values" .Values.redis "secrets" (list "redis")) | nindent 4 }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          command: [redis-server]
          # Persistence is off: the API requeues jobs from their records in the store.
          args:
            - --bind
            - {{ quote .Values.listenAddress }}
            - --requirepass
            - $(REDISCLI_AUTH)
            - --save
            - ""
            - --maxmemory
            - {{ quote .Values.redis.maxmemory }}
            - --maxmemory-policy
            - noeviction
          workingDir: /
          env:
            {{- include "echosweep.secretEnv" (list . "redis" "redis-password" "REDISCLI_AUTH") | nindent 12 }}
          ports:
            - {name: redis, containerPort: 6379}
          livenessProbe:
            tcpSocket: {port: redis}
            failureThreshold: 6
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          resources:
            {{- toYaml .Values.redis.resources | nindent 12 }}
          {{- include "echosweep.securityContext" . | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "echosweep.metadata" $self | nindent 2 }}
spec:
  selector:
    {{- include "echosweep.selector" $self | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
