package config

import (
	"maps"
	"slices"
	"testing"

	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// A level that is taken is what was written, and no overflow of it.
func FuzzLevel(f *testing.F) {
	for _, seed := range []string{"100Mi", "7.5%", "0", "NaN%", "-1", "1e19", "1e99", "100Ei", "100m"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		level, err := parseLevel(text)
		if err != nil {
			return
		}
		written, _ := resource.ParseQuantity(text) // zero for a percentage
		want := written.AsApproximateFloat64()
		if got := float64(level.Amount); got < want*0.999 || got > want*1.001+1 || !(level.Percent >= 0 && level.Percent <= 100) {
			t.Errorf("it is %+v", level)
		}
	})
}

// Any text for any flag is refused, or gives settings that a node can run with.
func FuzzFlags(f *testing.F) {
	names := append(slices.Sorted(maps.Keys(flagFields)), "node-labels", "node-ip")
	for i := range names {
		f.Add(uint8(i), "1")
	}
	for _, seed := range [][2]string{
		{"eviction-hard", "memory.available<100Mi, nodefs.available<10%"}, {"eviction-soft", "pid.available<1"}, {"kube-reserved", "cpu=1,memory=9Ei"},
		{"register-with-taints", "a=b:NoSchedule,c:NoExecute"}, {"register-with-taints", ":NoSchedule"}, {"node-ip", "10.0.0.1,::"}, {"node-labels", "a=b,c="},
	} {
		f.Add(uint8(slices.Index(names, seed[0])), seed[1])
	}
	f.Fuzz(func(t *testing.T, flag uint8, text string) {
		c, flags := &Config{}, pflag.NewFlagSet("", pflag.ContinueOnError)
		c.AddFlags(flags)
		if flags.Set(names[int(flag)%len(names)], text) != nil {
			return
		}
		if _, err := c.Load(); err != nil {
			return
		}
		capacity := resource.MustParse("8Gi")
		if left := c.Allocatable(corev1.ResourceList{corev1.ResourceMemory: capacity})[corev1.ResourceMemory]; left.Sign() < 0 || left.Cmp(capacity) > 0 {
			t.Errorf("%v of 8Gi is allocatable", &left)
		}
		if c.MaxPods <= 0 || slices.ContainsFunc(c.RegisterWithTaints, func(taint corev1.Taint) bool { return taint.Key == "" }) {
			t.Errorf("it takes %d pods and the taints %v", c.MaxPods, c.RegisterWithTaints)
		}
	})
}
