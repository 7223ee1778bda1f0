{{/* The Deployment and disruption budget of the API or a pool. Takes root, component and values. */}}
{{- define "echosweep.app" -}}
{{- $root := .root -}}
{{- $releaseValues := $root.Values -}}
{{- $values := deepCopy .values -}}
{{- $self := list $root .component -}}
{{- $isApi := eq .component "api" -}}
{{- /* After SIGTERM, the API keeps serving until every node has removed its endpoint. */ -}}
{{- $lameDuck := ternary 5 0 $isApi -}}
{{- $tag := $releaseValues.image.tag | default $root.Chart.AppVersion -}}
{{- if $isApi -}}
  {{- $tag = $releaseValues.image.apiTag | default (printf "%s-api" $tag) -}}
{{- else if $values.gpus -}}
  {{- $tag = $releaseValues.image.cudaTag | default (printf "%s-cuda" $tag) -}}
  {{- $_ := merge $values (dict "resources" (dict "limits" (dict $values.gpuResource $values.gpus))) -}}
  {{- $_ = set $values "tolerations" (append ($values.tolerations | default list) (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule")) -}}
{{- end -}}
{{- if not (hasKey $values "topologySpreadConstraints") -}}
  {{- $peers := dict "matchLabels" (include "echosweep.selector" $self | fromYaml) -}}
  {{- $_ := set $values "topologySpreadConstraints" (list (dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" "labelSelector" $peers)) -}}
{{- end -}}
{{- $secrets := ternary (list "auth" "redis" "store") (list "redis" "store") $isApi -}}
{{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" "9090" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "echosweep.metadata" $self | nindent 2 }}
spec:
  {{- if or $isApi (not $releaseValues.keda.enabled) }}
  replicas: {{ $values.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "echosweep.selector" $self | nindent 6 }}
  strategy:
    {{- if $values.gpus }}
    # Without a spare GPU, a new pod starts only after an old one has terminated.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  template:
    {{- include "echosweep.pod" (dict "root" $root "component" .component "values" $values "secrets" $secrets "annotations" $scrape) | nindent 4 }}
      serviceAccountName: {{ include "echosweep.name" $root }}-app
      terminationGracePeriodSeconds: {{ add $lameDuck $releaseValues.drainSeconds 10 }}
      containers:
        - name: {{ .component }}
          image: {{ printf "%s:%s" $releaseValues.image.repository $tag | quote }}
          imagePullPolicy: {{ $releaseValues.image.pullPolicy }}
          args: {{ ternary (list "serve") (list "worker" "--queue" .component) $isApi | toJson }}
          env:
            {{- include "echosweep.env" (dict "root" $root "api" $isApi "values" $values "lameDuck" $lameDuck) | nindent 12 }}
          ports:
            {{- if $isApi }}
            - {name: http, containerPort: 8000}
            {{- end }}
            - {name: metrics, containerPort: 9090}
          {{- $probePort := ternary "http" "metrics" $isApi }}
          # /healthz responds while kernels compile, so a slow warm-up delays only readiness.
          startupProbe:
            httpGet: {path: /healthz, port: {{ $probePort }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: {{ $probePort }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: {{ $probePort }}}
            periodSeconds: 5
            timeoutSeconds: 8
          resources:
            {{- toYaml $values.resources | nindent 12 }}
          {{- include "echosweep.securityContext" . | nindent 10 }}
          volumeMounts:
            {{- prepend $releaseValues.volumeMounts (dict "name" "tmp" "mountPath" "/tmp") | toYaml | nindent 12 }}
      volumes:
        {{- prepend $releaseValues.volumes (dict "name" "tmp" "emptyDir" dict) | toYaml | nindent 8 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "echosweep.metadata" $self | nindent 2 }}
spec:
  maxUnavailable: {{ $values.maxUnavailable }}
  # While Redis is rescheduled, no worker is ready, which must not block a node drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "echosweep.selector" $self | nindent 6 }}
{{- end }}

{{- define "echosweep.env" -}}
{{- $root := .root -}}
{{- $releaseValues := $root.Values -}}
{{- $store := $releaseValues.store -}}
{{- $settings := dict "host" $releaseValues.listenAddress "metrics_port" 9090 "drain_seconds" $releaseValues.drainSeconds -}}
{{- $variables := dict -}}
{{- if .api -}}
  {{- $_ := set $settings "lame_duck_seconds" .lameDuck -}}
{{- else -}}
  {{- $_ := set $settings "device" (ternary "cpu" "cuda" (not .values.gpus)) -}}
{{- end -}}
{{- if $store.bundled -}}
  {{- $_ := merge $settings (dict "store" "s3://echosweep/store" "models" "s3://echosweep/models") -}}
  {{- $variables = dict "AWS_ENDPOINT_URL" (printf "http://%s-store:8333" (include "echosweep.name" $root)) "AWS_REGION" "us-east-1" -}}
{{- else -}}
  {{- $_ := set $settings "store" (required "set store.external.location, or store.bundled=true" $store.external.location) -}}
  {{- $_ = set $variables "AWS_REGION" $store.external.region -}}
  {{- with $store.external.endpoint }}{{ $_ = set $variables "AWS_ENDPOINT_URL" . }}{{ end -}}
{{- end -}}
{{- range $name, $value := mergeOverwrite $settings $releaseValues.settings -}}
  {{- /* As JSON, since Helm would print a large number with an exponent. */ -}}
  {{- $_ := set $variables (printf "ECHOSWEEP_%s" (upper $name)) (ternary $value (toJson $value) (kindIs "string" $value)) -}}
{{- end -}}
{{- range .values.env }}{{ $_ := unset $variables .name }}{{ end -}}
{{- include "echosweep.secretEnv" (list $root "redis" "redis-url" "ECHOSWEEP_REDIS_URL") }}
{{- if .api }}
{{ include "echosweep.secretEnv" (list $root "auth" "api-keys" "ECHOSWEEP_API_KEYS") }}
{{- end }}
{{- if or $store.bundled $store.accessKeyId $store.existingSecret }}
{{ include "echosweep.storeCredentials" $root }}
{{- end }}
{{- range $name, $value := $variables }}
- {name: {{ $name }}, value: {{ quote $value }}}
{{- end }}
{{- with .values.env }}
{{ toYaml . }}
{{- end }}
{{- end }}
