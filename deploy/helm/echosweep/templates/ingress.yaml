{{- if .Values.ingress.enabled }}
{{- $ingress := .Values.ingress }}
{{- $settings := .Values.settings }}
{{- $largest := max ($settings.max_capture_bytes | default 8589934592) ($settings.max_cloud_bytes | default 268435456) }}
{{- /* Above the API's own limit, to allow for a multipart envelope. */}}
{{- $size := printf "%dm" (add (div $largest 1048576) 2) }}
{{- $seconds := add (ceil ($settings.deadline_seconds | default 120)) 60 | toString }}
{{- /* Unbuffered, so that keys are checked before a body is read and progress events are not delayed. */}}
{{- $sized := dict
  "nginx.ingress.kubernetes.io/proxy-body-size" $size
  "nginx.ingress.kubernetes.io/proxy-read-timeout" $seconds
  "nginx.ingress.kubernetes.io/proxy-send-timeout" $seconds
  "nginx.ingress.kubernetes.io/proxy-request-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.org/client-max-body-size" $size
  "nginx.org/proxy-read-timeout" (print $seconds "s")
  "nginx.org/proxy-send-timeout" (print $seconds "s")
  "nginx.org/proxy-buffering" "False"
-}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "echosweep.metadata" (list . "api") | nindent 2 }}
  annotations:
    {{- mergeOverwrite $sized $ingress.annotations | toYaml | nindent 4 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - hosts: [{{ quote $ingress.host }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - host: {{ required "set ingress.host" $ingress.host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "echosweep.name" . }}-api
                port: {name: http}
{{- end }}
