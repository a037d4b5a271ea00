# Alerts for xdpd. Name this file under rule_files in prometheus.yml.
groups:
  - name: xdpd
    rules:
      - alert: XdpdDown
        expr: up{job="xdpd"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }}: xdpd does not answer"
          description: The policy stays in force, but bans do not expire. See `journalctl -u xdpd`.

      - alert: XdpdUnderAttack
        expr: xdpd_guard_attack_active == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }}: {{ $labels.interface }} is under attack"
          description: Run `xdpctl guard status` to see what is being dropped.

      # One burst leaves the two-minute window before the five minutes are up.
      - alert: XdpdLossAfterRedirect
        expr: |
          sum by (job, instance, stage) (
               label_replace(rate(xdpd_cpumap_dropped_packets_total[2m]), "stage", "cpumap queue", "", "")
            or label_replace(rate(xdpd_dropped_packets_total{reason="congestion"}[2m]), "stage", "cpumap queue", "", "")
            or label_replace(rate(xdpd_cpumap_alloc_failures_total[2m]), "stage", "cpumap thread", "", "")
            or label_replace(rate(xdpd_devmap_dropped_packets_total[2m]), "stage", "transmit", "", "")
            or label_replace(rate(xdpd_redirect_errors_total[2m]), "stage", "redirect", "", "")
          ) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }}: {{ $value | humanize }} packets/s are lost at the {{ $labels.stage }}"
          description: The policy meant to deliver them. Run `xdpctl doctor`.

      - alert: XdpdInterfaceDetached
        expr: max without (mode) (xdpd_interface_attached) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }}: {{ $labels.interface }} is not guarded"
          description: It is in the policy, but no program is attached. Run `xdpctl status`.

      - alert: XdpdReloadFailed
        expr: xdpd_config_last_reload_successful == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }}: the config file was refused"
          description: The last good policy is in force. Run `xdpctl reload --dry-run`.

      - alert: XdpdFeedFailing
        expr: xdpd_feed_failing == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }}: a source of set {{ $labels.set }} is failing"
          description: Its last good list is in force. Run `xdpctl status`.

      - alert: XdpdFleetDisconnected
        expr: xdpd_fleet_connected == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }}: the fleet's cluster cannot be reached"
          description: The host keeps what it had, and misses new bans. Run `xdpctl fleet status`.

      # This also covers the problems that have no alert of their own, such as a pool's CPU that is
      # offline or an sFlow collector that cannot be reached. It waits longer than the other alerts,
      # so that the one which names the cause comes first.
      - alert: XdpdDegraded
        expr: xdpd_degraded == 1
        for: 20m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }}: xdpd reports a problem"
          description: Run `xdpctl status`, which lists each problem.

      - alert: XdpdGenericMode
        expr: xdpd_interface_attached{mode="generic"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }}: {{ $labels.interface }} runs in generic mode"
          description: That is much slower than native mode. Run `xdpctl doctor`.

      - alert: XdpdNearLimit
        expr: xdpd_capacity_used / xdpd_capacity > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }}: {{ $labels.resource }} are at {{ $value | humanizePercentage }} of the limit"
          description: A change that passes the limit is refused.
