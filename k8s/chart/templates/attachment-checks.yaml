{{- /*
A policy whose target does not exist is accepted by the cluster, and then nothing is checked.
These checks fail the install instead. `helm template` has no cluster to ask, and skips them.
*/ -}}

{{- define "toolgate.failAttachment" -}}
{{- fail (print . "; requests would pass unchecked (`verifyAttachment: false` skips this check)") -}}
{{- end -}}

{{- /* Takes the root and labels. Gives a JSON object whose `items` are the namespace's pods that have them. */ -}}
{{- define "toolgate.selectPods" -}}
{{- $selected := list -}}
{{- range $pod := (lookup "v1" "Pod" (first .).Release.Namespace "").items -}}
  {{- $matches := true -}}
  {{- range $key, $value := last $ -}}
    {{- if ne (get ($pod.metadata.labels | default dict) $key) $value }}{{ $matches = false }}{{ end -}}
  {{- end -}}
  {{- if $matches }}{{ $selected = append $selected $pod }}{{ end -}}
{{- end -}}
{{- toJson (dict "items" $selected) -}}
{{- end -}}

{{- define "toolgate.checkGateway" -}}
{{- $gateway := dict -}}
{{- if .Capabilities.APIVersions.Has "gateway.networking.k8s.io/v1/Gateway" -}}
  {{- $gateway = lookup "gateway.networking.k8s.io/v1" "Gateway" .Release.Namespace .Values.gateway -}}
{{- end -}}
{{- if not $gateway -}}
  {{- $advice := eq .Values.mesh "istio-gateway" | ternary " (for a gateway of networking.istio.io, set `gatewayPodLabels` in place of `gateway`)" "" -}}
  {{- include "toolgate.failAttachment" (printf "the namespace `%s` has no Gateway `%s` of gateway.networking.k8s.io%s" .Release.Namespace .Values.gateway $advice) -}}
{{- end -}}
{{- $class := $gateway.spec.gatewayClassName -}}
{{- $hasExpectedClass := eq (eq $class "istio-waypoint") (eq .Values.mesh "istio-waypoint") -}}
{{- if eq .Values.mesh "envoy-gateway" -}}
  {{- $controller := dig "spec" "controllerName" "" (lookup "gateway.networking.k8s.io/v1" "GatewayClass" "" $class) -}}
  {{- $hasExpectedClass = hasPrefix "gateway.envoyproxy.io/" $controller -}}
{{- end -}}
{{- if not $hasExpectedClass -}}
  {{- include "toolgate.failAttachment" (printf "the Gateway `%s` has the class `%s`, which does not fit `mesh: %s`" .Values.gateway $class .Values.mesh) -}}
{{- end -}}
{{- end -}}

{{- /* Istio attaches a policy by the labels of the gateway's pods, not by the Gateway. */ -}}
{{- define "toolgate.checkIstioPods" -}}
{{- $labels := include "toolgate.gatewayPodLabels" . | fromJson -}}
{{- $hasProxy := false -}}
{{- range (include "toolgate.selectPods" (list . $labels) | fromJson).items -}}
  {{- range .spec.containers }}{{ if eq .name "istio-proxy" }}{{ $hasProxy = true }}{{ end }}{{ end -}}
{{- end -}}
{{- if not $hasProxy -}}
  {{- include "toolgate.failAttachment" (printf "no Istio gateway pod in the namespace `%s` has the labels %s" .Release.Namespace (toJson $labels)) -}}
{{- end -}}
{{- end -}}

{{- define "toolgate.checkWaypoint" -}}
{{- $pods := (include "toolgate.selectPods" (list . (.Values.waypoint).serverPodLabels) | fromJson).items -}}
{{- if not $pods -}}
  {{- include "toolgate.failAttachment" (printf "no pod in the namespace `%s` has `waypoint.serverPodLabels`" .Release.Namespace) -}}
{{- end -}}
{{- range $pods -}}
  {{- if ne (dig "metadata" "annotations" "ambient.istio.io/redirection" "" .) "enabled" -}}
    {{- include "toolgate.failAttachment" (printf "the pod `%s` is not in the ambient mesh" .metadata.name) -}}
  {{- end -}}
{{- end -}}
{{- $namespaceLabels := dig "metadata" "labels" dict (lookup "v1" "Namespace" "" .Release.Namespace) -}}
{{- $isUsed := false -}}
{{- range (lookup "v1" "Service" .Release.Namespace "").items -}}
  {{- $labels := merge (dict) (.metadata.labels | default dict) $namespaceLabels -}}
  {{- $isInfrastructure := or (hasKey $labels "gateway.networking.k8s.io/gateway-name") (eq (get $labels "app.kubernetes.io/name") "toolgate") -}}
  {{- if and (eq (get $labels "istio.io/use-waypoint") $.Values.gateway) (not $isInfrastructure) -}}
    {{- $isUsed = true -}}
    {{- if ne (lower (get $labels "istio.io/ingress-use-waypoint")) "true" -}}
      {{- fail (printf "an ingress gateway would not send calls for the Service `%s` through the waypoint; label it `istio.io/ingress-use-waypoint=true`" .metadata.name) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if not $isUsed -}}
  {{- include "toolgate.failAttachment" (printf "no Service has the label `istio.io/use-waypoint=%s`" .Values.gateway) -}}
{{- end -}}
{{- end -}}

{{- /* In Envoy Gateway, an older policy on the Gateway, or one on a route, replaces the chart's. */ -}}
{{- define "toolgate.checkCompetingPolicies" -}}
{{- $namespace := .Release.Namespace -}}
{{- $targets := list (printf "Gateway/%s/%s" $namespace .Values.gateway) -}}
{{- range $route := (lookup "gateway.networking.k8s.io/v1" "HTTPRoute" "" "").items -}}
  {{- range $route.spec.parentRefs -}}
    {{- if and (eq .name $.Values.gateway) (eq (.namespace | default $route.metadata.namespace) $namespace) -}}
      {{- $targets = append $targets (printf "HTTPRoute/%s/%s" $route.metadata.namespace $route.metadata.name) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range $kind := list "SecurityPolicy" "EnvoyExtensionPolicy" -}}
  {{- range $policy := (lookup "gateway.envoyproxy.io/v1alpha1" $kind "" "").items -}}
    {{- $isOwn := and (eq $policy.metadata.namespace $namespace) (eq $policy.metadata.name (include "toolgate.name" $)) -}}
    {{- $merges := and $policy.spec.mergeType (not (or $policy.spec.extAuth $policy.spec.extProc)) -}}
    {{- range append ($policy.spec.targetRefs | default list) $policy.spec.targetRef | compact -}}
      {{- if and (has (printf "%s/%s/%s" .kind $policy.metadata.namespace .name) $targets) (not $isOwn) (not $merges) -}}
        {{- include "toolgate.failAttachment" (printf "the %s `%s/%s` replaces the chart's on the %s `%s`; remove it, or put it on a route with `mergeType`" $kind $policy.metadata.namespace $policy.metadata.name .kind .name) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{- /* With a cluster, even an empty list is an object. */ -}}
{{- if and (ne (toString .Values.verifyAttachment) "false") (include "toolgate.usesGateway" .) (lookup "v1" "Service" .Release.Namespace "") -}}
  {{- if .Values.gateway }}{{ include "toolgate.checkGateway" . }}{{ end -}}
  {{- if hasPrefix "istio-" .Values.mesh }}{{ include "toolgate.checkIstioPods" . }}{{ end -}}
  {{- if eq .Values.mesh "istio-waypoint" }}{{ include "toolgate.checkWaypoint" . }}{{ end -}}
  {{- if eq .Values.mesh "envoy-gateway" }}{{ include "toolgate.checkCompetingPolicies" . }}{{ end -}}
{{- end -}}
