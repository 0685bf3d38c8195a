# Prometheus alert rules for ckptfs. Name this file under rule_files in prometheus.yml.
# After a change, run: promtool test rules alerts.test.yml
groups:
  - name: ckptfs
    rules:
      - alert: CkptfsRpoMissed
        expr: ckptfs_objective_met{objective="rpo"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.store }} has more work at risk than its RPO. `ckptfs status` names the run."

      - alert: CkptfsRtoMissed
        expr: ckptfs_objective_met{objective="rto"} == 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.store }} misses its RTO. `ckptfs status` says why."

      # A save that pauses for longer than settle_time between two files looks damaged until it goes on.
      - alert: CkptfsCheckpointDamaged
        expr: ckptfs_checkpoints{state="damaged"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.store }} has a damaged checkpoint. Run `ckptfs verify --repair` or `ckptfs heal`."

      - alert: CkptfsFenced
        expr: ckptfs_fenced == 1 and ckptfs_mounted == 1
        labels: {severity: critical}
        annotations:
          summary: "Another writer took over from {{ $labels.store }}, where saves now fail."

      - alert: CkptfsStoreFull
        expr: ckptfs_full == 1 and ckptfs_mounted == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Saves to {{ $labels.store }} are waiting for room."

      - alert: CkptfsBacklogStranded
        expr: ckptfs_backlog_bytes > 0 and ckptfs_mounted == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.store }} was unmounted with data that is not durable. Mount it again."

      - alert: CkptfsPublishingFails
        expr: ckptfs_publish_failing == 1 and ckptfs_mounted == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.store }} cannot publish. `ckptfs status` has the error."

      - alert: CkptfsUploadsFallBehind
        expr: ckptfs_run_waiting_checkpoints > 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} saves faster than {{ $labels.store }} uploads."

      # Against the RPO where there is one, else against an hour. A replica with no copy yet has no lag.
      - alert: CkptfsReplicaBehind
        expr: |
          ckptfs_replica_failing == 1
          or ckptfs_replica_lag_seconds > ignoring (remote, objective) group_left ckptfs_objective_seconds{objective="rpo"}
          or (ckptfs_replica_lag_seconds > 3600 unless ignoring (remote, objective) ckptfs_objective_seconds{objective="rpo"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The replica {{ $labels.remote }} is behind."

      - alert: CkptfsHousekeepingFails
        expr: (ckptfs_maintenance_failing == 1 or ckptfs_monitor_failing == 1) and ckptfs_mounted == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Prune, gc or the hook fails on {{ $labels.store }}. `ckptfs status` has the error."

      - alert: CkptfsDrillOverdue
        expr: time() - ckptfs_drill_timestamp_seconds > 8 * 86400 and ckptfs_mounted == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.store }} has had no drill for over a week."

      # A mount that was killed leaves its last textfile behind. One that ended well writes ckptfs_mounted 0.
      - alert: CkptfsStatusStale
        expr: time() - ckptfs_status_timestamp_seconds > 300 and ckptfs_mounted == 1
        labels: {severity: critical}
        annotations:
          summary: "The figures of {{ $labels.store }} are over 5 minutes old. Its mount may be dead."
