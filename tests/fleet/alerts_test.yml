# For `promtool test rules`. The fleets "well", "done" and "paused" must raise no alert.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 5m
tests:
  - interval: 5m
    input_series:
      - {series: 'up{instance="well",job="covey"}', values: 1x40}
      - {series: 'up{instance="down",job="covey"}', values: 0x40}
      - {series: 'covey_alive{instance="well"}', values: 1x40}
      - {series: 'covey_broker_connected{instance="well"}', values: 1x40}
      - {series: 'covey_alive{instance="stuck"}', values: 0x40}
      - {series: 'covey_broker_connected{instance="stuck"}', values: 0x40}
      - {series: 'covey_alive{instance="cut"}', values: 1x40}
      - {series: 'covey_broker_connected{instance="cut"}', values: 0x40}
      - {series: 'covey_rounds_total{instance="well"}', values: 0+1x40}
      - {series: 'covey_done{instance="well"}', values: 0x40}
      - {series: 'covey_paused{instance="well"}', values: 0x40}
      - {series: 'covey_rounds_total{instance="done"}', values: 9x40}
      - {series: 'covey_done{instance="done"}', values: 1x40}
      - {series: 'covey_paused{instance="done"}', values: 0x40}
      - {series: 'covey_rounds_total{instance="paused"}', values: 9x40}
      - {series: 'covey_done{instance="paused"}', values: 0x40}
      - {series: 'covey_paused{instance="paused"}', values: 1x40}
      - {series: 'covey_rounds_total{instance="stalled"}', values: 9x40}
      - {series: 'covey_done{instance="stalled"}', values: 0x40}
      - {series: 'covey_paused{instance="stalled"}', values: 0x40}
      - {series: 'covey_devices{instance="well",state="ready"}', values: 8x40}
      - {series: 'covey_devices{instance="well",state="offline"}', values: 2x40}
      - {series: 'covey_devices{instance="well",state="revoked"}', values: 0x40}
      - {series: 'covey_devices_drifting{instance="well"}', values: 1x40}
      - {series: 'covey_devices{instance="ailing",state="ready"}', values: 7x40}
      - {series: 'covey_devices{instance="ailing",state="offline"}', values: 3x40}
      - {series: 'covey_devices{instance="ailing",state="revoked"}', values: 90x40}
      - {series: 'covey_devices_drifting{instance="ailing"}', values: 2x40}
      - {series: 'covey_release_held{instance="well"}', values: 0x40}
      - {series: 'covey_release_held{instance="ailing"}', values: 1x40}
      - {series: 'covey_release_rolled_back{instance="well"}', values: 0x40}
      - {series: 'covey_release_rolled_back{instance="ailing"}', values: 1x40}
      - {series: 'covey_privacy_epsilon_spent{instance="well"}', values: 7x40}
      - {series: 'covey_privacy_epsilon_budget{instance="well"}', values: 8x40}
      - {series: 'covey_privacy_epsilon_spent{instance="done"}', values: 8x40}
      - {series: 'covey_privacy_epsilon_budget{instance="done"}', values: 8x40}
      - {series: 'covey_privacy_epsilon_spent{instance="stalled"}', values: 7.5x40}
      - {series: 'covey_privacy_epsilon_budget{instance="stalled"}', values: 8x40}
      - {series: 'covey_health{instance="ailing"}', values: 2x40}
      - {series: 'covey_health{instance="well"}', values: 0x40}
      - {series: 'covey_alerts{instance="well",kind="stuck_round"}', values: 0x40}
      - {series: 'covey_health{instance="stalled"}', values: 1x40}
      - {series: 'covey_alerts{instance="stalled",kind="stuck_round"}', values: 1x40}
      - {series: 'covey_alerts{instance="stalled",kind="no_release"}', values: 0x40}
      - {series: 'covey_alerts{instance="ailing",kind="stuck_round"}', values: 1x40}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 3h
        exp_samples:
          - {labels: '{alertname="CoveyDown",instance="down"}', value: 1}
          - {labels: '{alertname="CoveyDown",instance="stuck"}', value: 1}
          - {labels: '{alertname="CoveyBrokerDown",instance="cut"}', value: 1}
          - {labels: '{alertname="CoveyFailing",instance="ailing"}', value: 1}
          - {labels: '{alertname="CoveyTrainingStalled",instance="stalled"}', value: 1}
          - {labels: '{alertname="CoveyDevicesNotContributing",instance="ailing"}', value: 1}
          - {labels: '{alertname="CoveyDrift",instance="ailing"}', value: 1}
          - {labels: '{alertname="CoveyReleaseRolledBack",instance="ailing"}', value: 1}
          - {labels: '{alertname="CoveyReleaseHeld",instance="ailing"}', value: 1}
          - {labels: '{alertname="CoveyPrivacyBudgetLow",instance="stalled"}', value: 1}
          - {labels: '{alertname="CoveyWarning",instance="stalled"}', value: 1}
