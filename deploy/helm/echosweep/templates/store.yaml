{{- if .Values.store.bundled }}
{{- $self := list . "store" }}
{{- $name := printf "%s-store" (include "echosweep.name" .) }}
{{- $disk := .Values.store.persistence }}
{{- $gibibytes := mul (regexFind "[0-9]+" $disk.size | atoi) (ternary 1024 1 (hasSuffix "Ti" $disk.size)) }}
{{- if lt $gibibytes 6 }}{{ fail "store.persistence.size must be at least 6Gi" }}{{ end -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "echosweep.metadata" $self | nindent 2 }}
spec:
  serviceName: {{ $name }}
  replicas: 1
  # Otherwise a pod that never became ready blocks the upgrade that would fix it.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "echosweep.selector" $self | nindent 6 }}
  template:
    {{- include "echosweep.pod" (dict "root" . "component" "store" "values" .Values.store "secrets" (list "store")) | nindent 4 }}
      # It can take 30 s to close its files, which equals the default grace period.
      terminationGracePeriodSeconds: 60
      containers:
        - name: store
          image: {{ quote .Values.store.image }}
          command: [weed, -logtostderr=true, server]
          args:
            - -dir=/data
            # Only S3 requires credentials, so the other components bind to loopback.
            - -ip=127.0.0.1
            - -ip.bind=127.0.0.1
            - -s3
            - {{ printf "-s3.ip.bind=%s" (.Values.listenAddress | replace "::" "[::]") | quote }}
            - -s3.iam=false
            - -s3.port.iceberg=0
            - -master.peers=none
            - -master.telemetry=false
            # Compaction reclaims space by copying a volume file without its deleted objects. It
            # never runs on a disk below minFreeSpace, which would stay full permanently. So the
            # file count is the limit, with headroom for one copy and for oversized files.
            - -master.volumeSizeLimitMB=1024
            - -volume.max={{ div (mul $gibibytes 2) 3 }}
            - -volume.minFreeSpace=0
            - -master.garbageThreshold=0.1
            - -volume.preStopSeconds=0
          env:
            {{- include "echosweep.storeCredentials" . | nindent 12 }}
            - {name: WEED_MASTER_VOLUME_GROWTH_COPY_1, value: "1"}
            # The parts of an upload whose API pod was killed are hidden from the API's own expiry.
            - {name: WEED_MASTER_MAINTENANCE_SCRIPTS, value: s3.clean.uploads -timeAgo=48h}
            # S3's gRPC port lets any caller add credentials, and cannot be disabled. Configured for
            # TLS with no certificate, it completes no connection.
            - {name: WEED_GRPC_CA, value: /dev/null}
            - {name: WEED_GRPC_S3_CERT, value: /dev/null}
            - {name: WEED_GRPC_S3_KEY, value: /dev/null}
          ports:
            - {name: s3, containerPort: 8333}
          # S3 responds before the volume files are open, so probe the volume server. Then write an
          # empty object, which creates the bucket and also succeeds on a full disk.
          startupProbe:
            exec:
              command: [
                curl, --fail-early, -fsS, "http://127.0.0.1:8080/healthz",
                --next, -fsS, -X, PUT, "http://127.0.0.1:8888/buckets/echosweep/.keep",
              ]
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: s3}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /healthz, port: s3}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.store.resources | nindent 12 }}
          {{- include "echosweep.securityContext" . | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          {{- if $disk.enabled }}
          persistentVolumeClaim:
            claimName: {{ $disk.existingClaim | default $name | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "echosweep.metadata" $self | nindent 2 }}
spec:
  selector:
    {{- include "echosweep.selector" $self | nindent 4 }}
  ports:
    - {name: s3, port: 8333, targetPort: s3}
{{- if and $disk.enabled (not $disk.existingClaim) }}
---
# This is a separate claim, because an upgrade cannot resize a volumeClaimTemplate.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "echosweep.metadata" $self | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with $disk.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote $disk.size }}
{{- end }}
{{- end }}
