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
