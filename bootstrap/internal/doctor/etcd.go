package doctor

import (
	"fmt"
	"slices"
	"time"

	"kermo.dev/bootstrap/internal/why"
)

const (
	// etcd's makers want an fsync under 10 ms. From ten times that, its heartbeats are late.
	slowDisk = 100 * time.Millisecond
	// firstSnapshot is how long a new daemon has to take one.
	firstSnapshot = 5 * time.Minute
)

func (e *exam) etcd() {
	members := e.all(Etcd)
	if len(members) == 0 {
		return
	}
	var out, leaderless []string
	var size, quota float64
	var fsync time.Duration
	for _, c := range members {
		if !e.up(c) {
			out = append(out, c.Node)
		}
		if c.After == nil {
			continue
		}
		if !e.up(c) {
			// etcd's count of active peers is no evidence: it includes one that lost power for minutes.
			leaderless = append(leaderless, "the member on "+c.Node+" has no leader")
		}
		if own := c.After.Sum("etcd_mvcc_db_total_size_in_bytes"); own > size {
			size, quota = own, c.After.Sum("etcd_server_quota_backend_bytes")
		}
		fsync = max(fsync, c.mean("etcd_disk_wal_fsync_duration_seconds"))
		e.disk(c)
	}
	healthy := len(members) - len(out)
	spare := healthy - (len(members)/2 + 1)
	switch {
	case len(leaderless) > 0 && (e.APIError != nil || spare < 0):
		e.find(Fault, "EtcdQuorum", "etcd has no quorum, or this member is cut off from it",
			"Start the other control-plane nodes, and check port 2380 between them. Only if most are lost for good: `kermo-etcd-ops recover-quorum`.", leaderless...)
	case e.APIError == nil && len(out) > 0:
		e.find(Fault, "EtcdMembers", fmt.Sprintf("etcd has %d of %d members, and can lose %d more", healthy, len(members), max(spare, 0)),
			"Bring them back, or run `kermo-etcd-ops member replace NAME`. Stop no other control-plane node meanwhile.", append(leaderless, "out: "+why.Some(out))...)
	}
	if e.APIError == nil && quota > 0 {
		e.state("etcd", "%d of %d members, can lose %d; %s of %s; fsync %s", healthy, len(members), max(spare, 0), sizeOf(size), sizeOf(quota), fsync.Round(100*time.Microsecond))
	}
	e.space(size, quota)
}

func sizeOf(n float64) string {
	if n >= 1<<30 {
		return fmt.Sprintf("%.1f GiB", n/(1<<30))
	}
	return fmt.Sprintf("%.1f MiB", n/(1<<20))
}

func (e *exam) disk(c *Component) {
	fsync, commit := c.mean("etcd_disk_wal_fsync_duration_seconds"), c.mean("etcd_disk_backend_commit_duration_seconds")
	if fsync > slowDisk || commit > 2*slowDisk {
		e.find(Warning, "EtcdDisk", "etcd's disk on "+c.Node+" is slow", "Give etcd's data folder a disk of its own, or stop what else writes there.",
			fmt.Sprintf("just now an fsync took %s and a commit %s on average", fsync.Round(time.Millisecond), commit.Round(time.Millisecond)))
	}
}

func (e *exam) space(size, quota float64) {
	const recoverSpace = "`kermo-etcd-ops status` names the largest types: delete some, or raise --quota-backend-bytes. Then run `kermo-etcd-ops recover-space`."
	anyDaemon := func(metric string, above float64) bool {
		return slices.ContainsFunc(e.measured(EtcdOps), func(c *Component) bool { return c.After.Sum(metric) > above })
	}
	used := fmt.Sprintf("the largest member has %s, and the quota is %s", sizeOf(size), sizeOf(quota))
	switch alarm, tight := anyDaemon("kermo_etcd_ops_alarms", 0), quota > 0 && size > 0.8*quota; {
	case alarm && tight:
		e.find(Fault, "EtcdSpace", "etcd is out of space, and refuses writes", recoverSpace, "it has raised an alarm", used)
	case alarm:
		e.find(Fault, "EtcdAlarm", "etcd has raised an alarm", "`kermo-etcd-ops status` names it, and what to do.", used)
	case tight:
		e.find(Warning, "EtcdSpace", "etcd is running out of space", recoverSpace, used)
	}
	if anyDaemon("kermo_etcd_ops_distinct_hashes", 1) {
		e.find(Fault, "EtcdCorrupt", "etcd's members hold different data", "Read in the log of kermo-etcd-ops which one differs, and run `kermo-etcd-ops member replace ID --name NAME --peer-urls URL`.",
			"their hashes differed at the last comparison")
	}
}

func (e *exam) backups() {
	daemons := e.measured(EtcdOps)
	if len(daemons) == 0 {
		if len(e.all(EtcdOps)) == 0 {
			e.report.Notes = append(e.report.Notes, "no pod of kermo-etcd-ops was found, so backups were not checked")
		}
		return
	}
	const taken = "kermo_etcd_ops_last_snapshot_timestamp_seconds"
	latest, started := daemons[0], 0.0
	for _, c := range daemons {
		if c.After.Sum(taken) > latest.After.Sum(taken) {
			latest = c
		}
		started = max(started, c.After.Sum("process_start_time_seconds"))
		for _, task := range c.After["kermo_etcd_ops_task_failing"] {
			if task.Value > 0 {
				name := task.Labels["task"]
				e.find(Fault, "EtcdTask", fmt.Sprintf("the %s task of %s fails", name, c), "Remove the cause in its log: `kubectl -n kube-system logs "+c.Pod+"`. It tries again by itself.",
					append([]string{fmt.Sprintf("%.0f attempts have failed", c.After.Sum("kermo_etcd_ops_task_failures_total", "task", name))}, c.Log...)...)
			}
		}
	}
	at := unixTime(latest.After.Sum(taken))
	state, stale := fmt.Sprintf("last snapshot %s, on %s", e.Ago(at), latest.Node), e.Now.Sub(at) > 2*latest.SnapshotInterval+time.Minute
	if at.Unix() == 0 {
		state, stale = "no snapshot yet", e.Now.Sub(unixTime(started)) > firstSnapshot
	}
	e.state("Backups", "%s", state)
	if latest.SnapshotInterval == 0 {
		e.find(Warning, "Backup", "etcd's snapshots are switched off", "Remove --snapshot-interval=0 from kermo-etcd-ops, unless something else backs etcd up.", state)
	} else if stale {
		e.find(Fault, "Backup", "etcd has no recent backup", "Read the log of kermo-etcd-ops on the etcd leader's node. For one now: `kermo-etcd-ops snapshot save FILE`.",
			state, "one is due every "+latest.SnapshotInterval.String())
	}
}
