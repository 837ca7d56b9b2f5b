# Examples. Set the times to suit your job: these are for rounds less than an hour apart.
groups:
  - name: covey
    rules:
      - alert: CoveyDown
        expr: up{job="covey"} == 0 or covey_alive == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The aggregator is down or stuck. See its log.

      - alert: CoveyBrokerDown
        expr: covey_broker_connected == 0 and covey_alive == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The aggregator can't reach its broker. Its log says why.

      - alert: CoveyFailing
        expr: covey_health == 2
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The fleet needs a person. `covey status` lists its alerts.

      - alert: CoveyWarning
        expr: covey_alerts > 0 and ignoring (kind) covey_health == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The fleet has a warning, {{ $labels.kind }}. `covey status` says more.

      - alert: CoveyTrainingStalled
        expr: changes(covey_rounds_total[1h]) == 0 and covey_done == 0 and covey_paused == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: No round is being merged. `covey status` says what it waits for.

      - alert: CoveyDevicesNotContributing
        expr: >
          sum without (state) (covey_devices{state=~"declined|failing|offline|outdated|cloned"})
          / sum without (state) (covey_devices{state!="revoked"}) > 0.25
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Over a quarter of the devices are not contributing. `covey status` says why.

      - alert: CoveyDrift
        expr: covey_devices_drifting / sum without (state) (covey_devices{state!="revoked"}) > 0.1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: On over a tenth of the devices, live readings differ from what the model learned.

      - alert: CoveyReleaseRolledBack
        expr: covey_release_rolled_back == 1
        labels: {severity: warning}
        annotations:
          summary: The newest release was rolled back. `covey releases` says why.

      - alert: CoveyReleaseHeld
        expr: covey_release_held == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: A release waits for `covey approve`.

      - alert: CoveyPrivacyBudgetLow
        expr: covey_privacy_epsilon_spent / covey_privacy_epsilon_budget > 0.9 and covey_done == 0
        labels: {severity: info}
        annotations:
          summary: Under a tenth of the privacy budget is left. Training ends when it is spent.
