# Run with: promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: an outage misses the RPO, and the alerts end with it
    interval: 1m
    input_series:
      - {series: 'ckptfs_mounted{store="/s"}', values: 1x60}
      - {series: 'ckptfs_objective_met{store="/s",objective="rpo"}', values: 1x9 0x9 1x9}
      - {series: 'ckptfs_publish_failing{store="/s"}', values: 0x4 1x14 0x9}
      - {series: 'ckptfs_run_waiting_checkpoints{store="/s",run="llama"}', values: 0 1 2 3x16 0x9}
    alert_rule_test:
      - {eval_time: 9m, alertname: CkptfsRpoMissed}
      - eval_time: 12m
        alertname: CkptfsRpoMissed
        exp_alerts:
          - exp_labels: {store: /s, objective: rpo, severity: critical}
            exp_annotations: {summary: "/s has more work at risk than its RPO. `ckptfs status` names the run."}
      - {eval_time: 12m, alertname: CkptfsRtoMissed}
      - {eval_time: 7m, alertname: CkptfsPublishingFails}
      - eval_time: 12m
        alertname: CkptfsPublishingFails
        exp_alerts:
          - exp_labels: {store: /s, severity: warning}
            exp_annotations: {summary: "/s cannot publish. `ckptfs status` has the error."}
      - {eval_time: 12m, alertname: CkptfsUploadsFallBehind}
      - eval_time: 19m
        alertname: CkptfsUploadsFallBehind
        exp_alerts:
          - exp_labels: {store: /s, run: llama, severity: warning}
            exp_annotations: {summary: "llama saves faster than /s uploads."}
      - {eval_time: 21m, alertname: CkptfsRpoMissed}
      - {eval_time: 21m, alertname: CkptfsPublishingFails}

  - name: damage that lasts, a full store, a fence and a failing gc
    interval: 1m
    input_series:
      - {series: 'ckptfs_mounted{store="/s"}', values: 1x60}
      - {series: 'ckptfs_checkpoints{store="/s",state="damaged"}', values: 0 1 1 0 1x40}
      - {series: 'ckptfs_checkpoints{store="/s",state="durable"}', values: 3x40}
      - {series: 'ckptfs_full{store="/s"}', values: 0x4 1x9}
      - {series: 'ckptfs_fenced{store="/s"}', values: 0x4 1x9}
      - {series: 'ckptfs_maintenance_failing{store="/s"}', values: 1x40}
    alert_rule_test:
      - {eval_time: 2m, alertname: CkptfsCheckpointDamaged}
      - eval_time: 10m
        alertname: CkptfsCheckpointDamaged
        exp_alerts:
          - exp_labels: {store: /s, state: damaged, severity: critical}
            exp_annotations: {summary: "/s has a damaged checkpoint. Run `ckptfs verify --repair` or `ckptfs heal`."}
      - {eval_time: 4m, alertname: CkptfsStoreFull}
      - eval_time: 7m
        alertname: CkptfsStoreFull
        exp_alerts:
          - exp_labels: {store: /s, severity: critical}
            exp_annotations: {summary: "Saves to /s are waiting for room."}
      - {eval_time: 4m, alertname: CkptfsFenced}
      - eval_time: 5m
        alertname: CkptfsFenced
        exp_alerts:
          - exp_labels: {store: /s, severity: critical}
            exp_annotations: {summary: "Another writer took over from /s, where saves now fail."}
      - {eval_time: 20m, alertname: CkptfsHousekeepingFails}
      - eval_time: 31m
        alertname: CkptfsHousekeepingFails
        exp_alerts:
          - exp_labels: {store: /s, severity: warning}
            exp_annotations: {summary: "Prune, gc or the hook fails on /s. `ckptfs status` has the error."}

  - name: a slow drill, and then none
    interval: 1m
    input_series:
      - {series: 'ckptfs_mounted{store="/s"}', values: 1x20}
      - {series: 'ckptfs_objective_met{store="/s",objective="rto"}', values: 1 0x9}
      - {series: 'ckptfs_drill_timestamp_seconds{store="/s"}', values: -690900x20}
    alert_rule_test:
      - {eval_time: 0m, alertname: CkptfsRtoMissed}
      - eval_time: 2m
        alertname: CkptfsRtoMissed
        exp_alerts:
          - exp_labels: {store: /s, objective: rto, severity: warning}
            exp_annotations: {summary: "/s misses its RTO. `ckptfs status` says why."}
      - {eval_time: 4m, alertname: CkptfsDrillOverdue}
      - eval_time: 6m
        alertname: CkptfsDrillOverdue
        exp_alerts:
          - exp_labels: {store: /s, severity: warning}
            exp_annotations: {summary: "/s has had no drill for over a week."}

  - name: only a killed mount is stale, and only an ended one strands its backlog
    interval: 1m
    input_series:
      - {series: 'ckptfs_mounted{store="/s"}', values: 1x60}
      - {series: 'ckptfs_status_timestamp_seconds{store="/s"}', values: 0x20}
      - {series: 'ckptfs_backlog_bytes{store="/s"}', values: 500x20}
      - {series: 'ckptfs_mounted{store="/ended"}', values: 0x20}
      - {series: 'ckptfs_status_timestamp_seconds{store="/ended"}', values: 0x20}
      - {series: 'ckptfs_backlog_bytes{store="/ended"}', values: 500x20}
      - {series: 'ckptfs_mounted{store="/done"}', values: 0x20}
      - {series: 'ckptfs_backlog_bytes{store="/done"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: CkptfsStatusStale}
      - eval_time: 6m
        alertname: CkptfsStatusStale
        exp_alerts:
          - exp_labels: {store: /s, severity: critical}
            exp_annotations: {summary: "The figures of /s are over 5 minutes old. Its mount may be dead."}
      - eval_time: 6m
        alertname: CkptfsBacklogStranded
        exp_alerts:
          - exp_labels: {store: /ended, severity: critical}
            exp_annotations: {summary: "/ended was unmounted with data that is not durable. Mount it again."}

  - name: a replica is held against the RPO, or else an hour
    interval: 1m
    input_series:
      - {series: 'ckptfs_objective_seconds{store="/s",objective="rpo"}', values: 900x20}
      - {series: 'ckptfs_replica_lag_seconds{store="/s",remote="/near"}', values: 60x20}
      - {series: 'ckptfs_replica_lag_seconds{store="/s",remote="/far"}', values: 1000x20}
      - {series: 'ckptfs_replica_lag_seconds{store="/free",remote="/near"}', values: 1000x20}
      - {series: 'ckptfs_replica_lag_seconds{store="/free",remote="/far"}', values: 4000x20}
      - {series: 'ckptfs_replica_failing{store="/s",remote="/new"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: CkptfsReplicaBehind}
      - eval_time: 11m
        alertname: CkptfsReplicaBehind
        exp_alerts:
          - exp_labels: {store: /s, remote: /far, severity: warning}
            exp_annotations: {summary: "The replica /far is behind."}
          - exp_labels: {store: /free, remote: /far, severity: warning}
            exp_annotations: {summary: "The replica /far is behind."}
          - exp_labels: {store: /s, remote: /new, severity: warning}
            exp_annotations: {summary: "The replica /new is behind."}
