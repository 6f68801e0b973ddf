# Prometheus rules for connshed; see docs/deployment.md. They keep every target label and require no
# particular job name. `irate` follows a recovery within one scrape, at intervals of up to a minute.
#
# A ServiceMonitor without honorLabels renames the `service` label to `exported_service`.
groups:
  - name: connshed
    rules:
      - record: connshed:requests_completed:rate
        expr: sum without (outcome) (irate(connshed_requests_total{outcome="completed"}[3m]))

      - record: connshed:requests_abandoned:rate
        expr: sum without (outcome) (irate(connshed_requests_total{outcome="abandoned"}[3m]))

      - record: connshed:connections_shed:rate
        expr: sum without (class, verdict, reason) (irate(connshed_connections_total{verdict!="admitted"}[3m]))

      - record: connshed:wait_to_budget:ratio
        expr: max without (signal) (connshed_signal_wait_seconds / connshed_signal_wait_threshold_seconds)

      - record: connshed:shedding:present
        expr: max without (state) (connshed_state{state="shedding"}) == 1

      # Present while a service does little useful work, for one of three reasons:
      # 1. Clients abandon more requests than it completes. Fewer than one a second count only in a
      #    known overload, so that a few cancellations on an idle service do not.
      # 2. It is overloaded through multiplexed connections, whose streams cannot be counted or shed.
      # 3. Requests are not measured, and its queue is far over the budget or does not drain.
      - record: connshed:collapsing:present
        expr: >-
          (
            connshed:requests_abandoned:rate > connshed:requests_completed:rate
            and (
              connshed:requests_abandoned:rate >= 1
              or connshed:shedding:present
              or max without (condition) (connshed_condition{condition="shedding-ineffective"})
            )
          )
          or max without (condition) (connshed_condition{condition="multiplexed"})
          or (
            (
              connshed:wait_to_budget:ratio > 2
              or max without (condition) (connshed_condition{condition="shedding-ineffective"})
            )
            unless connshed:requests_completed:rate
          )

      - alert: ConnshedShedding
        expr: >-
          (
            connshed:connections_shed:rate > 0
            or irate(connshed_requests_delayed_total[3m]) > 0
          )
          and connshed:shedding:present
          unless connshed:collapsing:present
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ or $labels.exported_service $labels.service }} is turning away excess load, and has not collapsed"
          description: "Some clients are shed or delayed. Run `connshed status` for the cause; add capacity, or reduce the load."

      - alert: ConnshedServiceCollapsing
        expr: connshed:collapsing:present
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Clients of {{ or $labels.exported_service $labels.service }} time out or wait far past the budget"
          description: "Shedding does not control this overload. Run `connshed status` for the conditions, and check for a dry run or an override."

      - alert: ConnshedBlind
        expr: max without (condition) (connshed_condition{condition=~"signal-unknown|signal-holding|accounting-unavailable"})
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The agent cannot read a signal of {{ or $labels.exported_service $labels.service }}, and may miss an overload"
          description: "Run `connshed status` to see which signal is missing, and why."

      - alert: ConnshedUnprotected
        expr: max without (state) (connshed_state{state=~"unprotected|waiting"}) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ or $labels.exported_service $labels.service }} has no listener, or its traffic bypasses the agent"
          description: "Run `connshed status` for the cause: no listener, a hook that is not attached, or a DNAT rule."

      - alert: ConnshedExemptAllowanceExhausted
        expr: max without (condition) (connshed_condition{condition="exempt-allowance-exhausted"})
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Health checks of {{ or $labels.exported_service $labels.service }} may be shed"
          description: "Exempt sources exceed exempt-rate. Raise it, or send health checks from an address or to a port with no other traffic."

      # A target is an agent if it exported connshed_build_info in the last day, or by its job's name.
      - alert: ConnshedDown
        expr: >-
          up == 0 and ignoring (version) last_over_time(connshed_build_info[1d])
          or up{job=~".*connshed.*"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The agent at {{ $labels.instance }} is down or frozen, and its ports are open"

      - alert: ConnshedReloadFailed
        expr: connshed_config_last_reload_successful == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The agent at {{ $labels.instance }} rejected its config file, and runs with the previous settings"
