# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a daemon that stays away, and one that restarts
    interval: 1m
    input_series:
      - { series: 'up{job="xdpd",instance="a"}', values: 1 0x5 }
      - { series: 'up{job="xdpd",instance="b"}', values: 1 1 1 0 1 1 }
      - { series: 'up{job="other",instance="c"}', values: 0x6 }
    alert_rule_test:
      - alertname: XdpdDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: warning, job: xdpd, instance: a }
            exp_annotations:
              summary: "a: xdpd does not answer"
              description: The policy stays in force, but bans do not expire. See `journalctl -u xdpd`.

  - name: steady loss at each stage
    interval: 30s
    input_series:
      - { series: 'xdpd_cpumap_dropped_packets_total{instance="a",cpu="2"}', values: 0+300x20 }
      - { series: 'xdpd_cpumap_dropped_packets_total{instance="a",cpu="3"}', values: 0+180x20 }
      - { series: 'xdpd_dropped_packets_total{instance="a",interface="eth0",reason="congestion"}', values: 0+120x20 }
      - { series: 'xdpd_cpumap_alloc_failures_total{instance="a",cpu="2"}', values: 0+30x20 }
      - { series: 'xdpd_devmap_dropped_packets_total{instance="b",interface="eth0",egress="eth1"}', values: 0+60x20 }
      - { series: 'xdpd_redirect_errors_total{instance="c",interface="eth0",errno="ENETDOWN"}', values: 0+90x20 }
    alert_rule_test:
      - { alertname: XdpdLossAfterRedirect, eval_time: 4m }
      - alertname: XdpdLossAfterRedirect
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, stage: cpumap queue }
            exp_annotations:
              summary: "a: 20 packets/s are lost at the cpumap queue"
              description: &loss The policy meant to deliver them. Run `xdpctl doctor`.
          - exp_labels: { severity: critical, instance: a, stage: cpumap thread }
            exp_annotations: { summary: "a: 1 packets/s are lost at the cpumap thread", description: *loss }
          - exp_labels: { severity: critical, instance: b, stage: transmit }
            exp_annotations: { summary: "b: 2 packets/s are lost at the transmit", description: *loss }
          - exp_labels: { severity: critical, instance: c, stage: redirect }
            exp_annotations: { summary: "c: 3 packets/s are lost at the redirect", description: *loss }

  - name: one burst of loss, and drops that the policy wants, wake nobody
    interval: 30s
    input_series:
      - { series: 'xdpd_cpumap_dropped_packets_total{instance="a",cpu="2"}', values: 0 0 5000x20 }
      - { series: 'xdpd_dropped_packets_total{instance="a",reason="rule"}', values: 0+9000x20 }
    alert_rule_test:
      - { alertname: XdpdLossAfterRedirect, eval_time: 6m }
      - { alertname: XdpdLossAfterRedirect, eval_time: 8m }

  - name: a native, a generic and a detached interface
    interval: 1m
    input_series:
      - { series: 'xdpd_interface_attached{instance="a",interface="eth0",mode="native"}', values: 1x9 }
      - { series: 'xdpd_interface_attached{instance="a",interface="eth0",mode="generic"}', values: 0x9 }
      - { series: 'xdpd_interface_attached{instance="a",interface="eth1",mode="native"}', values: 0x9 }
      - { series: 'xdpd_interface_attached{instance="a",interface="eth1",mode="generic"}', values: 1x9 }
      - { series: 'xdpd_interface_attached{instance="a",interface="eth2",mode="native"}', values: 1 1 0x7 }
      - { series: 'xdpd_interface_attached{instance="a",interface="eth2",mode="generic"}', values: 0x9 }
    alert_rule_test:
      - { alertname: XdpdInterfaceDetached, eval_time: 2m }
      - alertname: XdpdInterfaceDetached
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, interface: eth2 }
            exp_annotations:
              summary: "a: eth2 is not guarded"
              description: It is in the policy, but no program is attached. Run `xdpctl status`.
      - alertname: XdpdGenericMode
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, interface: eth1, mode: generic }
            exp_annotations:
              summary: "a: eth1 runs in generic mode"
              description: That is much slower than native mode. Run `xdpctl doctor`.

  - name: a refused config, until it is mended
    interval: 1m
    input_series:
      - { series: 'xdpd_config_last_reload_successful{instance="a"}', values: 1 0x6 1 1 }
    alert_rule_test:
      - alertname: XdpdReloadFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: "a: the config file was refused"
              description: The last good policy is in force. Run `xdpctl reload --dry-run`.
      - { alertname: XdpdReloadFailed, eval_time: 9m }

  - name: one resource near its limit, and one not
    interval: 1m
    input_series:
      - { series: 'xdpd_capacity{instance="a",resource="sets"}', values: 64x9 }
      - { series: 'xdpd_capacity_used{instance="a",resource="sets"}', values: 60x9 }
      - { series: 'xdpd_capacity{instance="a",resource="rules"}', values: 16384x9 }
      - { series: 'xdpd_capacity_used{instance="a",resource="rules"}', values: 14000x9 }
    alert_rule_test:
      - alertname: XdpdNearLimit
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, resource: sets }
            exp_annotations:
              summary: "a: sets are at 93.75% of the limit"
              description: A change that passes the limit is refused.

  - name: an attack on one of two interfaces, until it is over
    interval: 1m
    input_series:
      - { series: 'xdpd_guard_attack_active{instance="a",interface="eth0"}', values: 0 1 1 0 }
      - { series: 'xdpd_guard_attack_active{instance="a",interface="eth1"}', values: 0x3 }
    alert_rule_test:
      - alertname: XdpdUnderAttack
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, interface: eth0 }
            exp_annotations:
              summary: "a: eth0 is under attack"
              description: Run `xdpctl guard status` to see what is being dropped.
      - { alertname: XdpdUnderAttack, eval_time: 3m }

  - name: a feed that keeps failing, one that recovers, and a fleet that is out of reach
    interval: 1m
    input_series:
      - { series: 'xdpd_feed_failing{instance="a",set="block"}', values: 1x20 }
      - { series: 'xdpd_feed_failing{instance="a",set="tor"}', values: 1x5 0x15 }
      - { series: 'xdpd_fleet_connected{instance="a"}', values: 1 0 1 0x17 }
    alert_rule_test:
      - { alertname: XdpdFleetDisconnected, eval_time: 4m }
      - alertname: XdpdFleetDisconnected
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: "a: the fleet's cluster cannot be reached"
              description: The host keeps what it had, and misses new bans. Run `xdpctl fleet status`.
      - alertname: XdpdFeedFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, set: block }
            exp_annotations:
              summary: "a: a source of set block is failing"
              description: Its last good list is in force. Run `xdpctl status`.

  - name: a problem that lasts, one that passes, and a healthy host
    interval: 1m
    input_series:
      - { series: 'xdpd_degraded{instance="a"}', values: 1x25 0x5 }
      - { series: 'xdpd_degraded{instance="b"}', values: 1x10 0x20 }
      - { series: 'xdpd_degraded{instance="c"}', values: 0x30 }
    alert_rule_test:
      - { alertname: XdpdDegraded, eval_time: 19m }
      - alertname: XdpdDegraded
        eval_time: 21m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: "a: xdpd reports a problem"
              description: Run `xdpctl status`, which lists each problem.
      - { alertname: XdpdDegraded, eval_time: 27m }
