# The platform's core tools and resources. `catalog.core` in the config has the same form.
tools:
  stoa_platform_info: {scope: "stoa:platform:read", effect: read}
  stoa_health_check: {scope: "stoa:platform:read", effect: read}
  stoa_get_config: {scope: "stoa:platform:read", effect: read}
  stoa_list_tools: {effect: read, answer: list}
  stoa_get_tool_schema: {effect: read, answer: schema}
  stoa_search_tools: {effect: read, answer: search}

  stoa_list_apis: {scope: "stoa:catalog:read", effect: read}
  stoa_search_apis: {scope: "stoa:catalog:read", effect: read}
  stoa_get_api: {scope: "stoa:catalog:read", effect: read, target: api_id}
  stoa_get_api_versions: {scope: "stoa:catalog:read", effect: read, target: api_id}
  stoa_create_api: {scope: "stoa:catalog:write", effect: write, target: team}
  stoa_deploy_api: {scope: "stoa:catalog:write", effect: write, target: api_id, environment: true}
  stoa_undeploy_api: {scope: "stoa:catalog:write", effect: destructive, target: api_id, environment: true}
  stoa_deprecate_api: {scope: "stoa:catalog:write", effect: destructive, target: api_id}

  stoa_list_subscriptions: {scope: "stoa:subscriptions:read", effect: read}
  stoa_get_subscription: {scope: "stoa:subscriptions:read", effect: read, target: subscription_id}
  stoa_create_subscription: {scope: "stoa:subscriptions:write", effect: write, target: api_id, any_api: true}
  stoa_update_subscription: {scope: "stoa:subscriptions:write", effect: write, target: subscription_id}
  stoa_revoke_subscription: {scope: "stoa:subscriptions:write", effect: destructive, target: subscription_id}
  stoa_rotate_api_key: {scope: "stoa:subscriptions:write", effect: destructive, target: subscription_id}

  stoa_get_metrics: {scope: "stoa:metrics:read", effect: read, target: api_id}
  stoa_get_metrics_timeseries: {scope: "stoa:metrics:read", effect: read, target: api_id}
  stoa_get_slow_requests: {scope: "stoa:metrics:read", effect: read, target: api_id}
  stoa_list_alerts: {scope: "stoa:metrics:read", effect: read}
  stoa_list_errors: {scope: "stoa:logs:technical", effect: read, target: api_id}
  stoa_analyze_errors: {scope: "stoa:logs:technical", effect: read, target: api_id}
  stoa_get_error_details: {scope: "stoa:logs:technical", effect: read}
  stoa_get_error_snapshot: {scope: "stoa:logs:technical", effect: read}

  stoa_validate_contract: {scope: "stoa:catalog:read", effect: read}
  stoa_export_openapi: {scope: "stoa:catalog:read", effect: read, target: api_id}
  stoa_export_mcp: {scope: "stoa:catalog:read", effect: read, target: api_id}
  stoa_import_openapi: {scope: "stoa:catalog:write", effect: write, target: team}

  stoa_get_security_score: {scope: "stoa:security:read", effect: read}
  stoa_list_audit_events: {scope: "stoa:security:read", effect: read}
  stoa_scan_vulnerabilities: {scope: "stoa:security:write", effect: write}

# A resource's target is the first `{...}` of its URI.
resources:
  "stoa://platform/info": {scope: "stoa:platform:read"}
  "stoa://platform/health": {scope: "stoa:platform:read"}
  "stoa://apis": {scope: "stoa:catalog:read"}
  "stoa://apis/{id}": {scope: "stoa:catalog:read", target: api_id}
  "stoa://apis/{id}/versions": {scope: "stoa:catalog:read", target: api_id}
  "stoa://subscriptions": {scope: "stoa:subscriptions:read"}
  "stoa://subscriptions/{id}": {scope: "stoa:subscriptions:read", target: subscription_id}
  "stoa://metrics/{api_id}/summary": {scope: "stoa:metrics:read", target: api_id}
  "stoa://metrics/{api_id}/timeseries": {scope: "stoa:metrics:read", target: api_id}
  "stoa://alerts/active": {scope: "stoa:metrics:read"}
  "stoa://errors/{api_id}/recent": {scope: "stoa:logs:technical", target: api_id}
  "stoa://errors/{snapshot_id}": {scope: "stoa:logs:technical"}
  "stoa://audit/events": {scope: "stoa:security:read"}
  "stoa://security/score": {scope: "stoa:security:read"}
  "stoa://tools": {answer: list}

aliases:
  stoa_get_api_details: stoa_get_api
