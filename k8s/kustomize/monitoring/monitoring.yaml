# Written by k8s/render. Change it with a patch in an overlay.
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: toolgate-dashboard
  namespace: "toolgate"
  labels:
    app.kubernetes.io/name: toolgate
    app.kubernetes.io/instance: "toolgate"
    grafana_dashboard: "1"
data:
  toolgate.json: |
    {
      "uid": "toolgate",
      "title": "toolgate",
      "schemaVersion": 39,
      "refresh": "30s",
      "time": {"from": "now-6h", "to": "now"},
      "templating": {
        "list": [
          {"name": "datasource", "label": "Data source", "type": "datasource", "query": "prometheus"},
          {"name": "namespace", "label": "Namespace", "type": "query", "datasource": {"type": "prometheus", "uid": "${datasource}"}, "query": "label_values(toolgate_config_info, namespace)", "refresh": 2, "includeAll": true, "allValue": ".*", "multi": true}
        ]
      },
      "panels": [
        {
          "id": 1, "type": "stat", "title": "Pods up", "gridPos": {"x": 0, "y": 0, "w": 6, "h": 4},
          "datasource": {"type": "prometheus", "uid": "${datasource}"}, "fieldConfig": {"defaults": {"unit": "none"}},
          "targets": [
            {"refId": "A", "expr": "sum(up{job=\"toolgate\",namespace=~\"$namespace\"})", "legendFormat": "up"}
          ]
        },
        {
          "id": 2, "type": "stat", "title": "Config revisions in force", "gridPos": {"x": 6, "y": 0, "w": 6, "h": 4},
          "datasource": {"type": "prometheus", "uid": "${datasource}"}, "fieldConfig": {"defaults": {"unit": "none"}},
          "targets": [
            {"refId": "A", "expr": "count(count by (revision) (toolgate_config_info{namespace=~\"$namespace\"}))", "legendFormat": "revisions"}
          ]
        },
        {
          "id": 3, "type": "stat", "title": "Pods with a config error", "gridPos": {"x": 12, "y": 0, "w": 6, "h": 4},
          "datasource": {"type": "prometheus", "uid": "${datasource}"}, "fieldConfig": {"defaults": {"unit": "none"}},
          "targets": [
            {"refId": "A", "expr": "sum(1 - toolgate_config_last_reload_ok{namespace=~\"$namespace\"})", "legendFormat": "pods"}
          ]
        },
        {
          "id": 4, "type": "stat", "title": "Unenforced servers and tenants", "gridPos": {"x": 18, "y": 0, "w": 6, "h": 4},
          "datasource": {"type": "prometheus", "uid": "${datasource}"}, "fieldConfig": {"defaults": {"unit": "none"}},
          "targets": [
            {"refId": "A", "expr": "count(count by (name) (toolgate_unenforced{namespace=~\"$namespace\"})) or vector(0)", "legendFormat": "unenforced"}
          ]
        },
        {
          "id": 5, "type": "timeseries", "title": "Decisions", "gridPos": {"x": 0, "y": 4, "w": 12, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"}, "fieldConfig": {"defaults": {"unit": "reqps"}},
          "targets": [
            {"refId": "A", "expr": "sum by (decision) (rate(toolgate_decisions_total{namespace=~\"$namespace\"}[$__rate_interval]))", "legendFormat": "{{decision}}"}
          ]
        },
        {
          "id": 6, "type": "timeseries", "title": "Refusals", "gridPos": {"x": 12, "y": 4, "w": 12, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"}, "fieldConfig": {"defaults": {"unit": "reqps"}},
          "targets": [
            {"refId": "A", "expr": "sum by (reason) (rate(toolgate_decisions_total{namespace=~\"$namespace\",decision=\"deny\"}[$__rate_interval]))", "legendFormat": "{{reason}}"}
          ]
        },
        {
          "id": 7, "type": "timeseries", "title": "Time to a verdict", "gridPos": {"x": 0, "y": 12, "w": 12, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"}, "fieldConfig": {"defaults": {"unit": "s"}},
          "targets": [
            {"refId": "A", "expr": "histogram_quantile(0.5, sum by (le) (rate(toolgate_check_duration_seconds_bucket{namespace=~\"$namespace\"}[$__rate_interval])))", "legendFormat": "median"},
            {"refId": "B", "expr": "histogram_quantile(0.99, sum by (le) (rate(toolgate_check_duration_seconds_bucket{namespace=~\"$namespace\"}[$__rate_interval])))", "legendFormat": "99th percentile"}
          ]
        },
        {
          "id": 8, "type": "timeseries", "title": "Refusals that were not enforced", "gridPos": {"x": 12, "y": 12, "w": 12, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"}, "fieldConfig": {"defaults": {"unit": "reqps"}},
          "targets": [
            {"refId": "A", "expr": "sum by (mode, reason) (rate(toolgate_would_deny_total{namespace=~\"$namespace\"}[$__rate_interval]))", "legendFormat": "{{mode}}: {{reason}}"}
          ]
        },
        {
          "id": 9, "type": "timeseries", "title": "Policy decisions", "gridPos": {"x": 0, "y": 20, "w": 12, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"}, "fieldConfig": {"defaults": {"unit": "reqps"}},
          "targets": [
            {"refId": "A", "expr": "sum by (source) (rate(toolgate_policy_decisions_total{namespace=~\"$namespace\"}[$__rate_interval]))", "legendFormat": "{{source}}"}
          ]
        },
        {
          "id": 10, "type": "timeseries", "title": "Tokens and keys", "gridPos": {"x": 12, "y": 20, "w": 12, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"}, "fieldConfig": {"defaults": {"unit": "ops"}},
          "targets": [
            {"refId": "A", "expr": "sum(rate(toolgate_token_cache_misses_total{namespace=~\"$namespace\"}[$__rate_interval]))", "legendFormat": "tokens verified in full"},
            {"refId": "B", "expr": "sum by (result) (rate(toolgate_key_fetches_total{namespace=~\"$namespace\"}[$__rate_interval]))", "legendFormat": "key fetches: {{result}}"}
          ]
        },
        {
          "id": 11, "type": "timeseries", "title": "Requests for consent", "gridPos": {"x": 0, "y": 28, "w": 12, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"}, "fieldConfig": {"defaults": {"unit": "ops"}},
          "targets": [
            {"refId": "A", "expr": "sum by (status) (rate(toolgate_approvals_total{namespace=~\"$namespace\"}[$__rate_interval]))", "legendFormat": "{{status}}"}
          ]
        },
        {
          "id": 12, "type": "timeseries", "title": "Audit log trouble", "gridPos": {"x": 12, "y": 28, "w": 12, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"}, "fieldConfig": {"defaults": {"unit": "ops"}},
          "targets": [
            {"refId": "A", "expr": "sum(rate(toolgate_audit_stalls_total{namespace=~\"$namespace\"}[$__rate_interval]))", "legendFormat": "stalls"},
            {"refId": "B", "expr": "sum(rate(toolgate_audit_dropped_total{namespace=~\"$namespace\"}[$__rate_interval]))", "legendFormat": "dropped lines"}
          ]
        },
        {
          "id": 13, "type": "timeseries", "title": "Ledger entries", "gridPos": {"x": 0, "y": 36, "w": 12, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"}, "fieldConfig": {"defaults": {"unit": "short"}},
          "targets": [
            {"refId": "A", "expr": "max by (ledger) (toolgate_store_entries{namespace=~\"$namespace\"})", "legendFormat": "shared: {{ledger}}"},
            {"refId": "B", "expr": "sum(toolgate_proof_ledger_entries{namespace=~\"$namespace\"})", "legendFormat": "embedded: proofs"},
            {"refId": "C", "expr": "sum(toolgate_owned_ids{namespace=~\"$namespace\"})", "legendFormat": "embedded: owners"}
          ]
        },
        {
          "id": 14, "type": "timeseries", "title": "Round trips to the shared store", "gridPos": {"x": 12, "y": 36, "w": 12, "h": 8},
          "datasource": {"type": "prometheus", "uid": "${datasource}"}, "fieldConfig": {"defaults": {"unit": "s"}},
          "targets": [
            {"refId": "A", "expr": "histogram_quantile(0.5, sum by (le) (rate(toolgate_store_call_seconds_bucket{namespace=~\"$namespace\"}[$__rate_interval])))", "legendFormat": "median"},
            {"refId": "B", "expr": "histogram_quantile(0.99, sum by (le) (rate(toolgate_store_call_seconds_bucket{namespace=~\"$namespace\"}[$__rate_interval])))", "legendFormat": "99th percentile"}
          ]
        }
      ]
    }
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: toolgate
  namespace: "toolgate"
  labels:
    app.kubernetes.io/name: toolgate
    app.kubernetes.io/instance: "toolgate"
spec:
  groups:
    - name: toolgate
      rules:
        - alert: ToolgateDown
          expr: sum by (namespace) (up{job="toolgate"}) == 0 or absent(up{job="toolgate"})
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: "No toolgate pod answers, so every call is refused."
        - alert: ToolgateCannotDecide
          expr: |
            sum by (namespace, reason) (rate(toolgate_decisions_total{reason=~"keys_unavailable|issuer_unavailable|policy_unavailable|store_unavailable|store_full|audit_unavailable|proof_ledger_full|overloaded|response_filter_missing|internal_error"}[5m]))
              / ignoring (reason) group_left sum by (namespace) (rate(toolgate_decisions_total[5m])) > 0.01
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "Over 1% of calls are refused with {{ $labels.reason }}."
        - alert: ToolgateAuditStalls
          expr: increase(toolgate_audit_stalls_total[10m]) > 0
          labels: {severity: critical}
          annotations:
            summary: "The audit log could not be written in time, and calls were refused."
        - alert: ToolgateStoreDown
          expr: toolgate_store_up == 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "A pod is cut off from the shared store, and refuses calls."
        - alert: ToolgateStoreEvicts
          expr: toolgate_store_evicts == 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "The shared store may evict keys. Set its maxmemory-policy to noeviction."
        - alert: ToolgateStoreJournalFails
          expr: toolgate_store_journal_ok == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "A pod cannot copy agents and revocations to its volume."
        - alert: ToolgateConfigNotInForce
          expr: toolgate_config_last_reload_ok == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "The config has errors, and the last good one is still in force. See the pod's log."
        - alert: ToolgateKeyFetchesFail
          expr: increase(toolgate_key_fetches_total{result="failed"}[15m]) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "An issuer's keys cannot be fetched. Its callers are refused once the last good keys are too old."
        - alert: ToolgateSlowChecks
          expr: histogram_quantile(0.99, sum by (namespace, le) (rate(toolgate_check_duration_seconds_bucket[5m]))) > 0.1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "Over 1% of checks take longer than 100 ms."
        - alert: ToolgateProofsReplayed
          expr: sum by (namespace) (rate(toolgate_decisions_total{reason="proof_replayed"}[5m])) > 0.1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "DPoP proofs are being reused, by a broken client or by someone who captured them."
        - alert: ToolgateNotEnforcing
          expr: max by (namespace, mode, name) (toolgate_unenforced) == 1
          for: 7d
          labels: {severity: info}
          annotations:
            summary: "{{ $labels.name }} has been in {{ $labels.mode }} mode for a week."
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: toolgate
  namespace: "toolgate"
  labels:
    app.kubernetes.io/name: toolgate
    app.kubernetes.io/instance: "toolgate"
spec:
  # The rules and the dashboard go by job="toolgate".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: toolgate
      app.kubernetes.io/instance: "toolgate"
  endpoints:
    - {port: admin, path: /metrics, interval: 30s}
