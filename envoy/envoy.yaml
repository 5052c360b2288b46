# Envoy in front of one MCP server or API, asking toolgate about every request.
#
#   client -> :8080 (this Envoy) -> :3000 (your server)
#                  `-> :9191 (toolgate)
#
# Run it with `envoy -c envoy.yaml`. Everything listens on loopback. Before opening the listener
# to a network, turn TLS on: remove the `#tls ` prefixes below.

admin:
  address:
    socket_address: {address: 127.0.0.1, port_value: 9901}

overload_manager:
  resource_monitors:
    - name: envoy.resource_monitors.global_downstream_max_connections
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig
        max_active_downstream_connections: 10000

static_resources:
  listeners:
    - name: main
      address:
        socket_address: {address: 127.0.0.1, port_value: 8080}
      per_connection_buffer_limit_bytes: 32768
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: main
                # The peer's address is the client's. Behind a load balancer, set `trusted_hops` in toolgate.
                use_remote_address: true
                # The gate and the upstream get the same path, in one normal form.
                normalize_path: true
                merge_slashes: true
                path_with_escaped_slashes_action: REJECT_REQUEST
                # A client cannot write its own x-forwarded-client-cert.
                forward_client_cert_details: SANITIZE
                common_http_protocol_options:
                  idle_timeout: 3600s
                  headers_with_underscores_action: REJECT_REQUEST
                  # Bounds the streams that toolgate does not inspect, such as those of public routes.
                  max_stream_duration: 3600s
                http2_protocol_options:
                  max_concurrent_streams: 100
                  initial_stream_window_size: 65536
                  initial_connection_window_size: 1048576
                request_headers_timeout: 10s
                request_timeout: 60s
                # Event streams may be silent for long.
                stream_idle_timeout: 0s
                access_log:
                  - name: envoy.access_loggers.stdout
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog
                      log_format:
                        json_format:
                          time: "%START_TIME%"
                          method: "%REQ(:METHOD)%"
                          path: "%PATH(NQ)%"
                          status: "%RESPONSE_CODE%"
                          reason: "%DYNAMIC_METADATA(envoy.filters.http.ext_authz:reason)%"
                          # The `id` of the line in toolgate's audit log.
                          decision_id: "%DYNAMIC_METADATA(envoy.filters.http.ext_authz:decision_id)%"
                route_config:
                  virtual_hosts:
                    - name: upstream
                      # toolgate refuses any host and path that is not in its `servers`.
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          # The default of 15 s would cut event streams and slow tools.
                          route: {cluster: upstream, timeout: 0s}
                          # With several servers, give each a route, and pin it:
                          #pin typed_per_filter_config:
                          #pin   envoy.filters.http.ext_authz:
                          #pin     "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthzPerRoute
                          #pin     check_settings:
                          #pin       context_extensions: {server: "http://localhost:8080/mcp"}
                http_filters:
                  # Exempt no route from this filter; list open routes under `public` in toolgate.
                  # A filter that changes the route or the body must come before it.
                  - name: envoy.filters.http.ext_authz
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
                      transport_api_version: V3
                      grpc_service:
                        envoy_grpc: {cluster_name: toolgate}
                        # A check takes microseconds. This leaves room to fetch a key that is new.
                        timeout: 2s
                      failure_mode_allow: false
                      status_on_error: {code: ServiceUnavailable}
                      validate_mutations: true
                      # Repeated headers stay apart, and no byte is replaced.
                      encode_raw_headers: true
                      # For certificate-bound tokens.
                      include_peer_certificate: true
                      with_request_body:
                        max_request_bytes: 4194304
                        # Never true: the gate would judge the start of a body, and all of it would go on.
                        allow_partial_message: false
                        pack_as_bytes: true
                  # Sends toolgate the responses that it must inspect: lists, sessions and tasks.
                  # It also denies any request that ext_authz did not check.
                  - name: toolgate.answers
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.common.matching.v3.ExtensionWithMatcher
                      extension_config:
                        name: envoy.filters.http.ext_proc
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                          grpc_service:
                            envoy_grpc: {cluster_name: toolgate}
                          failure_mode_allow: false
                          status_on_error: {code: ServiceUnavailable}
                          message_timeout: 2s
                          route_cache_action: RETAIN
                          processing_mode:
                            request_header_mode: SEND
                            response_header_mode: SEND
                            response_body_mode: FULL_DUPLEX_STREAMED
                            response_trailer_mode: SEND
                          metadata_options:
                            forwarding_namespaces:
                              untyped: [envoy.filters.http.ext_authz]
                      # A call whose check returned `inspect` skips it.
                      xds_matcher:
                        matcher_list:
                          matchers:
                            - predicate:
                                single_predicate:
                                  input:
                                    name: inspect
                                    typed_config:
                                      "@type": type.googleapis.com/envoy.extensions.matching.common_inputs.network.v3.DynamicMetadataInput
                                      filter: envoy.filters.http.ext_authz
                                      path: [{key: inspect}]
                                  custom_match:
                                    name: value
                                    typed_config:
                                      "@type": type.googleapis.com/envoy.extensions.matching.input_matchers.metadata.v3.Metadata
                                      value: {present_match: true}
                              on_match:
                                action:
                                  name: skip
                                  typed_config:
                                    "@type": type.googleapis.com/envoy.extensions.filters.common.matcher.action.v3.SkipFilter
                  # Sends toolgate any other response that is a stream, so that it can end the stream.
                  - name: toolgate.streams
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.common.matching.v3.ExtensionWithMatcher
                      extension_config:
                        name: envoy.filters.http.ext_proc
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                          grpc_service:
                            envoy_grpc: {cluster_name: toolgate}
                          failure_mode_allow: false
                          status_on_error: {code: ServiceUnavailable}
                          message_timeout: 2s
                          route_cache_action: RETAIN
                          processing_mode:
                            request_header_mode: SKIP
                            response_header_mode: SEND
                            response_body_mode: FULL_DUPLEX_STREAMED
                            response_trailer_mode: SEND
                          metadata_options:
                            forwarding_namespaces:
                              untyped: [envoy.filters.http.ext_authz]
                      # A response with a length skips it, as does an MCP response in JSON.
                      xds_matcher:
                        matcher_list:
                          matchers:
                            - predicate:
                                not_matcher:
                                  single_predicate:
                                    input:
                                      name: inspect
                                      typed_config:
                                        "@type": type.googleapis.com/envoy.extensions.matching.common_inputs.network.v3.DynamicMetadataInput
                                        filter: envoy.filters.http.ext_authz
                                        path: [{key: inspect}]
                                    custom_match:
                                      name: value
                                      typed_config:
                                        "@type": type.googleapis.com/envoy.extensions.matching.input_matchers.metadata.v3.Metadata
                                        value: {string_match: {prefix: streams}}
                              on_match:
                                action:
                                  name: skip
                                  typed_config:
                                    "@type": type.googleapis.com/envoy.extensions.filters.common.matcher.action.v3.SkipFilter
                            - predicate:
                                single_predicate:
                                  input:
                                    name: content-length
                                    typed_config:
                                      "@type": type.googleapis.com/envoy.type.matcher.v3.HttpResponseHeaderMatchInput
                                      header_name: content-length
                                  value_match: {safe_regex: {google_re2: {}, regex: "[0-9]+"}}
                              on_match:
                                action:
                                  name: skip
                                  typed_config:
                                    "@type": type.googleapis.com/envoy.extensions.filters.common.matcher.action.v3.SkipFilter
                            - predicate:
                                and_matcher:
                                  predicate:
                                    - single_predicate:
                                        input:
                                          name: content-type
                                          typed_config:
                                            "@type": type.googleapis.com/envoy.type.matcher.v3.HttpResponseHeaderMatchInput
                                            header_name: content-type
                                        value_match: {prefix: application/json, ignore_case: true}
                                    - single_predicate:
                                        input:
                                          name: inspect
                                          typed_config:
                                            "@type": type.googleapis.com/envoy.extensions.matching.common_inputs.network.v3.DynamicMetadataInput
                                            filter: envoy.filters.http.ext_authz
                                            path: [{key: inspect}]
                                        custom_match:
                                          name: value
                                          typed_config:
                                            "@type": type.googleapis.com/envoy.extensions.matching.input_matchers.metadata.v3.Metadata
                                            value: {string_match: {exact: streams}}
                              on_match:
                                action:
                                  name: skip
                                  typed_config:
                                    "@type": type.googleapis.com/envoy.extensions.filters.common.matcher.action.v3.SkipFilter
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
          #tls transport_socket:
          #tls   name: envoy.transport_sockets.tls
          #tls   typed_config:
          #tls     "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
          #tls     # Asked for but not demanded, so that DPoP and mTLS clients share the listener.
          #tls     require_client_certificate: false
          #tls     common_tls_context:
          #tls       alpn_protocols: [h2, http/1.1]
          #tls       tls_certificates:
          #tls         - certificate_chain: {filename: server.pem}
          #tls           private_key: {filename: server.key}
          #tls       validation_context:
          #tls         trusted_ca: {filename: clients.pem}

  clusters:
    - name: toolgate
      connect_timeout: 1s
      # A followed event stream stays open to toolgate. At the default of 1024 they would shut out checks.
      circuit_breakers:
        thresholds:
          - {max_requests: 1000000, max_pending_requests: 1000000}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options: {}
      load_assignment:
        cluster_name: toolgate
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    # For a Unix socket, write `pipe: {path: /run/toolgate.sock}`.
                    socket_address: {address: 127.0.0.1, port_value: 9191}

    - name: upstream
      connect_timeout: 5s
      # At the defaults, 1024 event streams would make every other call wait.
      circuit_breakers:
        thresholds:
          - {max_connections: 1000000, max_requests: 1000000, max_pending_requests: 1000000}
      per_connection_buffer_limit_bytes: 32768
      load_assignment:
        cluster_name: upstream
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 3000}
