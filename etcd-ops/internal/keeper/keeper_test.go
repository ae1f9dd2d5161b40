package keeper

import (
	"testing"
	"time"

	"kermo.dev/etcd-ops/internal/cluster"
)

func TestDefragmentationWaitsForThresholdWindowAndPeers(t *testing.T) {
	for name, test := range map[string]struct {
		members      int
		inUse        int64
		window, time string
		single, want bool
	}{
		"due":                     {3, 500, "", "12:00", false, true},
		"too little is free":      {3, 501, "", "12:00", false, false},
		"alone":                   {1, 100, "", "12:00", false, false},
		"two have no spare":       {2, 100, "", "12:00", false, false},
		"alone, but asked for":    {1, 100, "", "12:00", true, true},
		"at the window's start":   {3, 100, "2:00-04:00", "02:00", false, true},
		"at the window's end":     {3, 100, "02:00-04:00", "04:00", false, false},
		"after midnight":          {3, 100, "23:00-04:00", "00:30", false, true},
		"outside a night's hours": {3, 100, "23:00-04:00", "12:00", false, false},
	} {
		o := Options{DefragPercent: 50, DefragMinBytes: 100, DefragSingleMember: test.single}
		if test.window != "" {
			if err := o.DefragWindow.Set(test.window); err != nil {
				t.Fatal(err)
			}
		}
		state := &cluster.State{}
		for i := range test.members {
			state.Members = append(state.Members, &cluster.Member{Healthy: true, Leader: i == 0, Given: true, Size: 1000, SizeInUse: test.inUse})
		}
		now, _ := time.Parse("15:04", test.time)
		if got := o.fragmented(state, state.Members[0], now); got != test.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestSnapshotsComeOnlyFromMembersThatAMajorityAgreesWith(t *testing.T) {
	for name, test := range map[string]struct {
		hashes []uint32
		alarm  cluster.ID
		want   string
	}{
		"all agree":         {hashes: []uint32{7, 7, 7}, want: "1"},
		"the first differs": {hashes: []uint32{8, 7, 7}, want: "2"},
		"etcd's own alarm":  {hashes: []uint32{7, 7, 7}, alarm: 1, want: "2"},
		"one against one":   {hashes: []uint32{7, 8}},
		"all differ":        {hashes: []uint32{7, 8, 9}},
	} {
		state, byHash := &cluster.State{Alarms: []cluster.Alarm{{Member: test.alarm, Kind: "CORRUPT"}}}, map[uint32][]*cluster.Member{}
		for i, hash := range test.hashes {
			m := &cluster.Member{ID: cluster.ID(i + 1), Healthy: true, Conn: &cluster.Conn{}}
			state.Members, byHash[hash] = append(state.Members, m), append(byHash[hash], m)
		}
		k := &Keeper{outvoted: cluster.Outvoted(byHash)}
		got := ""
		if source, err := k.soundSource(state); err == nil {
			got = source.String()
		}
		if got != test.want {
			t.Errorf("%s: the source is %q, want %q", name, got, test.want)
		}
	}
}
