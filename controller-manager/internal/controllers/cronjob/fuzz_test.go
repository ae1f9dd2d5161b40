package cronjob

import (
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
)

// Whatever the schedule and however old the last start, latest ends, with a time that no other follows before now.
func FuzzSchedule(f *testing.F) {
	f.Add("*/5 1-3 * * MON", "Europe/Kyiv", uint16(3))
	f.Add("@every 90m", "", uint16(1000))
	f.Add("0 0 30 2 *", "", uint16(2000)) // never, and longer ago than a Duration holds
	f.Add("TZ=UTC", "", uint16(0))
	now := time.Date(2026, 3, 29, 12, 0, 30, 0, time.UTC)
	f.Fuzz(func(t *testing.T, text, zone string, years uint16) {
		spec := batchv1.CronJobSpec{Schedule: text}
		if zone != "" {
			spec.TimeZone = &zone
		}
		schedule, err := parse(&spec)
		if err != nil {
			return
		}
		since := now.AddDate(-int(years%2025), 0, -1)
		due := latest(schedule, since, now)
		if due.IsZero() {
			return
		}
		if next := schedule.Next(due); !due.After(since) || due.After(now) || !next.IsZero() && !next.After(now) {
			t.Errorf("from %v to %v, %v is due, and then %v", since, now, due, next)
		}
	})
}
